//! What tells a model where a request stands in its sequence: the id, and the control inputs.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use crate::schema::ModelSequenceBatching;
use crate::schema::model_sequence_batching::Control;
use crate::schema::model_sequence_batching::control::Kind;
use crate::{DataType, Parameter, Result, Signature, Tensor, invalid};

/// The flag of a sequence's first request.
pub const START: u32 = 1;
/// The flag of its last.
pub const END: u32 = 2;

/// A correlation id that names a sequence. 7 and "7" are two.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs)]
pub enum SequenceId {
    Number(u64),
    Text(Arc<str>),
}

impl SequenceId {
    /// Zero and the empty text name none.
    pub fn of(correlation_id: &Parameter) -> Option<Self> {
        match correlation_id {
            Parameter::Text(text) => (!text.is_empty()).then(|| Self::Text(text.as_str().into())),
            &Parameter::Int(number @ 1..) => Some(Self::Number(number as u64)),
            &Parameter::UInt(number @ 1..) => Some(Self::Number(number)),
            _ => None,
        }
    }
}

impl From<SequenceId> for Parameter {
    fn from(id: SequenceId) -> Self {
        match id {
            SequenceId::Number(number) => number.into(),
            SequenceId::Text(text) => Self::Text(text.to_string()),
        }
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Text(text) => text.fmt(f),
        }
    }
}

/// The inputs that the server adds to each request of a sequence.
pub struct Controls(Vec<(Kind, Tensor<[Bytes; 2]>)>);

impl Controls {
    /// The error has the name of the control input that is wrong, and the cause.
    pub fn new(
        settings: &ModelSequenceBatching,
        signature: &Signature,
    ) -> Result<Self, (String, String)> {
        let shape = vec![1; 1 + usize::from(signature.max_batch_size > 0)];
        let mut controls = Vec::<(Kind, Tensor<_>)>::new();
        for input in &settings.control_input {
            let name = &input.name;
            let refuse = |cause: &str| (name.clone(), format!("control input '{name}' {cause}"));
            let [control] = input.control.as_slice() else {
                return Err(refuse("must have exactly one control"));
            };
            let is_taken = controls.iter().any(|it| it.1.name == *name);
            if name.is_empty() || is_taken || signature.input(name).is_some() {
                return Err(refuse("must have a name that no other input has"));
            }
            if controls.iter().any(|it| it.0 == control.kind()) {
                return Err(refuse(&format!("is the second {}", control.kind().as_str_name())));
            }
            let (datatype, data) = values(control).map_err(refuse)?;
            let tensor = Tensor { name: name.clone(), datatype, shape: shape.clone(), data };
            controls.push((control.kind(), tensor));
        }
        Ok(Self(controls))
    }

    fn id_type(&self) -> Option<DataType> {
        self.0.iter().find(|it| it.0 == Kind::ControlSequenceCorrid).map(|it| it.1.datatype)
    }

    /// An id of the type that the model takes.
    pub fn made_up_id(&self, number: u64) -> SequenceId {
        match self.id_type() {
            Some(DataType::Bytes) => SequenceId::Text(number.to_string().into()),
            _ => SequenceId::Number(number),
        }
    }

    /// Refuses an id that its control input cannot hold: cut short, it could be another's.
    pub fn check(&self, id: &SequenceId, model: &str) -> Result<()> {
        let Some(datatype) = self.id_type() else { return Ok(()) };
        let fits = match (id, datatype) {
            (SequenceId::Text(text), DataType::Bytes) => u32::try_from(text.len()).is_ok(),
            (&SequenceId::Number(number), DataType::Int32) => i32::try_from(number).is_ok(),
            (&SequenceId::Number(number), DataType::UInt32) => u32::try_from(number).is_ok(),
            (&SequenceId::Number(number), DataType::Int64) => i64::try_from(number).is_ok(),
            (SequenceId::Number(_), DataType::UInt64) => true,
            _ => false,
        };
        if fits {
            return Ok(());
        }
        Err(invalid!(
            "correlation ID {id} does not fit the CONTROL_SEQUENCE_CORRID of model '{model}', \
                 whose data type is {datatype}"
        ))
    }

    /// For a request with this checked id and these flags, or for one that fills an empty slot.
    pub fn inputs<D>(
        &self,
        request: Option<(&SequenceId, u32)>,
        hold: impl Fn(Bytes) -> D,
    ) -> impl Iterator<Item = Tensor<D>> {
        self.0.iter().map(move |(kind, input)| {
            let [no, yes] = &input.data;
            let bytes = match (kind, request) {
                (Kind::ControlSequenceCorrid, Some((SequenceId::Number(number), _))) => {
                    Bytes::copy_from_slice(&number.to_le_bytes()[..no.len()])
                }
                (Kind::ControlSequenceCorrid, Some((SequenceId::Text(text), _))) => {
                    [&(text.len() as u32).to_le_bytes(), text.as_bytes()].concat().into()
                }
                (Kind::ControlSequenceStart, Some((_, flags))) if flags & START != 0 => yes.clone(),
                (Kind::ControlSequenceEnd, Some((_, flags))) if flags & END != 0 => yes.clone(),
                (Kind::ControlSequenceReady, Some(_)) => yes.clone(),
                _ => no.clone(),
            };
            input.clone().with(hold(bytes))
        })
    }
}

/// A control's type, and its elements for false and for true.
fn values(control: &Control) -> Result<(DataType, [Bytes; 2]), &'static str> {
    use DataType::{Bool, Fp32, Int32, Int64, UInt32, UInt64};
    let pair = |values: [&[u8]; 2]| values.map(Bytes::copy_from_slice);
    let lists =
        (&control.int32_false_true[..], &control.fp32_false_true[..], &control.bool_false_true[..]);
    if control.kind() == Kind::ControlSequenceCorrid {
        return match (DataType::from_number(control.data_type), lists) {
            (
                Some(datatype @ (Int32 | Int64 | UInt32 | UInt64 | DataType::Bytes)),
                ([], [], []),
            ) => Ok((datatype, pair([&[0; 8][..datatype.size().unwrap_or(4)], &[]]))),
            _ => Err("must have only a data_type: a 32-bit or 64-bit integer, or TYPE_STRING"),
        };
    }
    match lists {
        ([no, yes], [], []) => Ok((Int32, pair([&no.to_le_bytes(), &yes.to_le_bytes()]))),
        ([], [no, yes], []) => Ok((Fp32, pair([&no.to_le_bytes(), &yes.to_le_bytes()]))),
        ([], [], &[no, yes]) => Ok((Bool, pair([&[no.into()], &[yes.into()]]))),
        _ => Err(
            "must have two values in one of int32_false_true, fp32_false_true and bool_false_true",
        ),
    }
}
