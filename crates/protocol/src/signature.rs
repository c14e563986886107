//! Which requests a model takes, and what it says it gives.

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::mem;

use smallvec::{SmallVec, smallvec};

use crate::schema::model_metadata_response::TensorMetadata;
use crate::schema::{ModelConfig, ModelMetadataResponse, ModelTensorReshape};
use crate::types::tensor::show;
use crate::{DataType, Request, Result, Tensor, invalid};

/// A dimension of any length.
pub(crate) const ANY: i64 = -1;

/// One declared input or output.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type.
    pub datatype: DataType,
    /// Whether a request may leave it out.
    pub optional: bool,
    /// Whether requests in one batch may differ in its shape.
    pub ragged: bool,
    /// The shape that clients see, with the batch dimension if there is one.
    outer: Vec<i64>,
    /// The shape that the model sees, if that is another.
    inner: Option<Vec<i64>>,
}

/// The inputs and outputs of one model.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs)]
pub struct Signature {
    pub model: String,
    /// Zero if its tensors have no batch dimension.
    pub max_batch_size: usize,
    pub decoupled: bool,
    pub platform: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// The indices of the inputs and of the outputs, in the order of their names.
    by_name: [Vec<usize>; 2],
}

impl Signature {
    /// `config` has been checked.
    pub(crate) fn new(config: &ModelConfig) -> Self {
        let batch: &[i64] = if config.max_batch_size > 0 { &[ANY] } else { &[] };
        let port = |name: &str, datatype, dims, reshape: &Option<ModelTensorReshape>| Port {
            name: name.into(),
            datatype: DataType::from_number(datatype).expect("the config was checked"),
            optional: false,
            ragged: false,
            outer: [batch, dims].concat(),
            inner: reshape.as_ref().map(|it| [batch, &it.shape].concat()),
        };
        let inputs = config.input.iter().map(|it| Port {
            optional: it.optional,
            ragged: it.allow_ragged_batch,
            ..port(&it.name, it.data_type, &it.dims, &it.reshape)
        });
        let outputs =
            config.output.iter().map(|it| port(&it.name, it.data_type, &it.dims, &it.reshape));
        let (inputs, outputs) = (Vec::from_iter(inputs), Vec::from_iter(outputs));
        let order = |ports: &Vec<Port>| {
            let mut order = Vec::from_iter(0..ports.len());
            order.sort_by_key(|&index| &ports[index].name);
            order
        };
        Self {
            by_name: [&inputs, &outputs].map(order),
            model: config.name.clone(),
            max_batch_size: config.max_batch_size as usize,
            decoupled: config.model_transaction_policy.is_some_and(|it| it.decoupled),
            platform: if config.platform.is_empty() { &config.backend } else { &config.platform }
                .clone(),
            inputs,
            outputs,
        }
    }

    /// The input of that name.
    pub fn input(&self, name: &str) -> Option<&Port> {
        find(&self.inputs, &self.by_name[0], name).map(|index| &self.inputs[index])
    }

    /// The output of that name.
    pub fn output(&self, name: &str) -> Option<&Port> {
        find(&self.outputs, &self.by_name[1], name).map(|index| &self.outputs[index])
    }

    /// Checks a request's names, types and shapes, and reshapes its inputs for the model.
    pub fn admit<D>(&self, request: &mut Request<D>) -> Result<()> {
        let model = &self.model;
        if let Some(name) = request.outputs.iter().find(|name| self.output(name).is_none()) {
            return Err(invalid!("unexpected inference output '{name}' for model '{model}'"));
        }
        let mut is_given: SmallVec<[bool; 16]> = smallvec![false; self.inputs.len()];
        for input in &request.inputs {
            let name = &input.name;
            let index = find(&self.inputs, &self.by_name[0], name).ok_or_else(|| {
                invalid!("unexpected inference input '{name}' for model '{model}'")
            })?;
            if mem::replace(&mut is_given[index], true) {
                return Err(invalid!("input '{name}' already exists in request"));
            }
            self.check_input(&self.inputs[index], input, &request.inputs[0])?;
        }
        self.check_complete(&request.inputs, &is_given)?;
        for input in &mut request.inputs {
            if let Some(Port { outer, inner: Some(inner), .. }) = self.input(&input.name) {
                input.shape = translate(&input.shape, outer, inner);
            }
        }
        Ok(())
    }

    fn check_input<D>(&self, port: &Port, input: &Tensor<D>, first: &Tensor<D>) -> Result<()> {
        let (model, name, most) = (&self.model, &input.name, self.max_batch_size);
        if input.datatype != port.datatype {
            return Err(invalid!(
                "inference input '{name}' data-type is '{}', but model '{model}' expects '{}'",
                input.datatype,
                port.datatype
            ));
        }
        if most > 0 && input.shape.is_empty() {
            return Err(invalid!(
                "input '{name}' has no shape but model requires batch dimension for '{model}'"
            ));
        }
        if !fits(&input.shape, &port.outer) {
            return Err(invalid!(
                "unexpected shape for input '{name}' for model '{model}'. Expected {}, got {}{}",
                show(&port.outer),
                show(&input.shape),
                if most > 0 {
                    ". With max_batch_size, the first dimension is the batch"
                } else {
                    ""
                }
            ));
        }
        match input.shape.first().filter(|_| most > 0) {
            Some(batch) if Some(batch) != first.shape.first() => {
                Err(invalid!("input '{name}' batch size does not match other inputs for '{model}'"))
            }
            Some(0) => Err(invalid!("inference request batch-size must be >= 1 for '{model}'")),
            Some(&batch) if batch > most => {
                Err(invalid!("inference request batch-size must be <= {most} for '{model}'"))
            }
            _ => Ok(()),
        }
    }

    fn check_complete<D>(&self, given: &[Tensor<D>], is_given: &[bool]) -> Result<()> {
        let required = || self.inputs.iter().filter(|port| !port.optional);
        let missing: Vec<_> = (self.inputs.iter().zip(is_given))
            .filter(|&(port, &is_given)| !(is_given || port.optional))
            .map(|(port, _)| format!("'{}'", port.name))
            .collect();
        if missing.is_empty() {
            return Ok(());
        }
        let expected = match (required().count(), self.inputs.len()) {
            (least, most) if least == most => format!("{most} inputs"),
            (least, most) => format!("number of inputs between {least} and {most}"),
        };
        let names: Vec<_> = given.iter().map(|input| format!("'{}'", input.name)).collect();
        Err(invalid!(
            "expected {expected} but got {} inputs for model '{}'. Got input(s) {}, but missing \
             required input(s) {}",
            given.len(),
            self.model,
            show(&names),
            show(&missing)
        ))
    }

    /// How much of a batch an admitted request takes.
    pub fn batch_size<D>(&self, request: &Request<D>) -> usize {
        request.inputs.first().filter(|_| self.max_batch_size > 0).map_or(1, |it| it.shape[0])
    }

    /// Whether two admitted requests may share a batch: models concatenate their inputs.
    pub fn batchable<D>(&self, one: &Request<D>, other: &Request<D>) -> bool {
        let by_name =
            LazyCell::new(|| BTreeMap::from_iter(other.inputs.iter().map(|it| (&it.name, it))));
        let matches = |(input, peer): (&Tensor<D>, &Tensor<D>)| {
            let peer = if peer.name == input.name {
                Some(peer)
            } else {
                by_name.get(&input.name).copied()
            };
            peer.is_some_and(|peer| {
                peer.shape.get(1..) == input.shape.get(1..)
                    || self.input(&input.name).is_some_and(|port| port.ragged)
            })
        };
        one.inputs.len() == other.inputs.len() && one.inputs.iter().zip(&other.inputs).all(matches)
    }

    /// The answer to a request for the model's metadata.
    pub fn metadata(&self, versions: Vec<String>) -> ModelMetadataResponse {
        let describe = |port: &Port| TensorMetadata {
            name: port.name.clone(),
            datatype: port.datatype.name().into(),
            shape: port.outer.clone(),
        };
        ModelMetadataResponse {
            name: self.model.clone(),
            versions,
            platform: self.platform.clone(),
            inputs: self.inputs.iter().map(describe).collect(),
            outputs: self.outputs.iter().map(describe).collect(),
        }
    }
}

impl Port {
    /// Gives an output the shape that clients expect. If it is not as declared, it is left alone
    /// and the error says how it differs.
    pub fn present<D>(&self, output: &mut Tensor<D>) -> Result<(), String> {
        let declared = self.inner.as_ref().unwrap_or(&self.outer);
        if !fits(&output.shape, declared) {
            return Err(format!("has shape {}, not {}", show(&output.shape), show(declared)));
        }
        if self.inner.is_some() {
            output.shape = translate(&output.shape, declared, &self.outer);
        }
        if output.datatype != self.datatype {
            return Err(format!("is {}, not {}", output.datatype, self.datatype));
        }
        Ok(())
    }

    /// Whether what this port gives can be what `other` takes. Each flag says whether that port's
    /// model batches. As in Triton, one that does not may take a batch whole or as its one item.
    pub(crate) fn can_feed(&self, batches: bool, other: &Self, other_batches: bool) -> bool {
        let agree = |ours: &[i64], theirs: &[i64]| {
            ours.len() == theirs.len()
                && ours.iter().zip(theirs).all(|(&a, &b)| a == b || a == ANY || b == ANY)
        };
        agree(&self.outer, &other.outer)
            || agree(&self.outer[batches.into()..], &other.outer[other_batches.into()..])
    }

    /// Adds or drops a batch dimension of one, if that makes the shape fit.
    pub fn adapt(&self, shape: &mut Vec<usize>) {
        if shape.first() == Some(&1) && fits(&shape[1..], &self.outer) {
            shape.remove(0);
        } else if self.outer.first() == Some(&ANY) && fits(shape, &self.outer[1..]) {
            shape.insert(0, 1);
        }
    }

    pub(crate) fn show_shape(&self) -> String {
        show(&self.outer)
    }

    /// An input of `count` elements that came with no shape. The last free dimension takes them.
    pub(crate) fn shapeless<D>(&self, count: usize, data: D) -> Result<Tensor<D>> {
        let mut shape: Vec<_> = self.outer.iter().map(|len| len.unsigned_abs() as usize).collect();
        let fixed: usize = shape.iter().product();
        if let Some(free) = self.outer.iter().rposition(|&len| len == ANY) {
            shape[free] = count / fixed;
        }
        let input = Tensor { name: self.name.clone(), datatype: self.datatype, shape, data };
        if input.count() != count {
            return Err(invalid!(
                "can not convert input '{}' to tensor with proper shape: {count} elements do not \
                 fill {}",
                self.name,
                show(&self.outer)
            ));
        }
        Ok(input)
    }
}

/// The index of the port with this name. `order` has the indices in the order of the names.
fn find(ports: &[Port], order: &[usize], name: &str) -> Option<usize> {
    order.binary_search_by(|&index| ports[index].name.as_str().cmp(name)).ok().map(|at| order[at])
}

pub(crate) fn fits(shape: &[usize], dims: &[i64]) -> bool {
    shape.len() == dims.len()
        && shape.iter().zip(dims).all(|(&len, &dim)| dim == ANY || dim as usize == len)
}

/// `shape` fits `from`. Its free dimensions become those of `to`, in order.
fn translate(shape: &[usize], from: &[i64], to: &[i64]) -> Vec<usize> {
    let mut free = shape.iter().zip(from).filter(|&(_, &dim)| dim == ANY).map(|(&len, _)| len);
    to.iter().map(|&dim| if dim == ANY { free.next().unwrap_or(1) } else { dim as usize }).collect()
}
