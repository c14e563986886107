//! A sequence's `state`: tensors that one request's outputs hand to the next request's inputs.

use super::validity::{check_port, is_inside};
use super::{Config, Remark};
use crate::schema::model_sequence_batching::State as Settings;
use crate::schema::model_sequence_batching::initial_state::StateData;
use crate::signature::{ANY, fits};
use crate::types::tensor::show;
use crate::{Code, DataType, Result, Tensor};

/// One tensor of a sequence's state.
#[derive(Clone, Debug)]
pub struct State {
    /// The input of a sequence's first request. Its data is the name of a file, or `None` for zeros.
    pub initial: Tensor<Option<String>>,
    /// The output that becomes the next request's input.
    pub output: String,
    /// With the batch dimension, if there is one.
    dims: Vec<i64>,
}

impl State {
    /// Whether a model's output can be the next input.
    pub fn check<D>(&self, output: &Tensor<D>) -> Result<()> {
        let declared = self.initial.datatype;
        if output.datatype == declared && fits(&output.shape, &self.dims) {
            return Ok(());
        }
        Err(Code::Internal.because(format_args!(
            "state output '{}' is {} {}, but the config says {declared} {}",
            self.output,
            output.datatype,
            show(&output.shape),
            show(&self.dims)
        )))
    }
}

impl Config {
    /// The state of each sequence. It has no tensors unless the config declares some.
    pub fn states(&self) -> Result<Vec<State>, Remark> {
        let Some(sequences) = self.sequences() else { return Ok(Vec::new()) };
        let inputs = self.settings.input.iter().map(|it| &it.name);
        let mut inputs: Vec<_> =
            inputs.chain(sequences.control_input.iter().map(|it| &it.name)).collect();
        let mut states = Vec::<State>::new();
        for settings in &sequences.state {
            let Settings { input_name, output_name, .. } = settings;
            let state = if input_name.is_empty() || inputs.contains(&input_name) {
                Err("must have an input_name that no other input has".into())
            } else if output_name.is_empty() || states.iter().any(|it| it.output == *output_name) {
                Err("must have an output_name that no other state has".into())
            } else {
                self.state(settings)
            };
            let refuse = |cause| {
                self.remark(&["state", input_name], format!("state '{input_name}' {cause}"))
            };
            states.push(state.map_err(refuse)?);
            inputs.push(input_name);
        }
        Ok(states)
    }

    fn state(&self, settings: &Settings) -> Result<State, String> {
        if self.settings.model_transaction_policy.is_some_and(|it| it.decoupled) {
            return Err("is not supported in a decoupled model".into());
        }
        check_port(settings.data_type, &settings.dims, &None)?;
        let datatype = DataType::from_number(settings.data_type).expect("the port was checked");
        let (shape, file) = match settings.initial_state.as_slice() {
            [] => {
                (settings.dims.iter().map(|&len| if len == ANY { 1 } else { len }).collect(), None)
            }
            [initial] if initial.data_type != settings.data_type => {
                return Err("has an initial_state of another data_type".into());
            }
            [initial] => match &initial.state_data {
                Some(StateData::ZeroData(_)) => (initial.dims.clone(), None),
                Some(StateData::DataFile(file)) if is_inside(file) => {
                    (initial.dims.clone(), Some(file.clone()))
                }
                _ => return Err("needs zero_data, or a data_file in initial_state/".into()),
            },
            _ => return Err("has more than one initial_state".into()),
        };
        let batch: &[i64] = if self.settings.max_batch_size > 0 { &[1] } else { &[] };
        let (name, dims) = (settings.input_name.clone(), [batch, &settings.dims].concat());
        let initial = Tensor::input(name, datatype.name(), &[batch, &shape].concat(), file);
        let initial = initial.ok().filter(|it| fits(&it.shape, &dims)).ok_or_else(|| {
            format!(
                "has dims {}, which initial dims {} do not fit",
                show(&settings.dims),
                show(&shape)
            )
        })?;
        Ok(State { initial, output: settings.output_name.clone(), dims })
    }
}
