//! The parameters of single tensors: shared memory, and classification.

use std::collections::BTreeMap;

use crate::{Parameter, Request, Result, invalid};

const REGION: &str = "shared_memory_region";
const OFFSET: &str = "shared_memory_offset";
const BYTE_SIZE: &str = "shared_memory_byte_size";
const CLASSIFICATION: &str = "classification";

/// A range of bytes in a region that the client registered.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs)]
pub struct Span {
    pub region: String,
    pub offset: usize,
    pub len: usize,
}

/// What the client wants in the place of an output's elements.
#[derive(Clone, Debug, PartialEq)]
pub enum Delivery {
    /// Nothing: they are written to its memory.
    Shared(Span),
    /// So many of the highest, as text.
    Classes(usize),
}

/// What a request asks of the server for single tensors, by their names. No model sees it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Extras {
    /// The inputs whose elements are in the client's memory.
    pub inputs: BTreeMap<String, Span>,
    #[expect(missing_docs)]
    pub outputs: Vec<(String, Delivery)>,
}

impl<D> Request<D> {
    /// Where an input's elements are, if they did not come with the request.
    pub fn shared_input(&self, name: &str) -> Option<&Span> {
        self.extras.as_ref()?.inputs.get(name)
    }
}

/// One tensor's parameters, as they come.
#[derive(Default)]
pub(crate) struct TensorParameters {
    region: Option<String>,
    offset: usize,
    len: Option<usize>,
    classes: usize,
}

impl TensorParameters {
    /// Passes over a parameter that is about something else.
    pub fn take(&mut self, name: &str, value: Parameter) -> Result<()> {
        match (name, value) {
            (REGION, Parameter::Text(region)) => self.region = Some(region),
            (REGION, _) => return Err(invalid!("parameter '{REGION}' must be a string")),
            (OFFSET, value) => self.offset = value.count(name)? as usize,
            (BYTE_SIZE, value) => self.len = Some(value.count(name)? as usize),
            (CLASSIFICATION, value) => self.classes = value.count(name)? as usize,
            _ => {}
        }
        Ok(())
    }

    fn span(self, name: &str) -> Result<Option<Span>> {
        match (self.region, self.len) {
            (None, None) => Ok(None),
            (Some(region), Some(len)) => Ok(Some(Span { region, offset: self.offset, len })),
            _ => Err(invalid!("'{name}' must have both '{REGION}' and '{BYTE_SIZE}', or neither")),
        }
    }

    /// Returns whether the input is in shared memory.
    pub fn of_input(self, name: &str, extras: &mut Option<Box<Extras>>) -> Result<bool> {
        let Some(span) = self.span(name)? else { return Ok(false) };
        extras.get_or_insert_default().inputs.insert(name.into(), span);
        Ok(true)
    }

    /// Returns whether the output goes to shared memory.
    pub fn of_output(self, name: &str, extras: &mut Option<Box<Extras>>) -> Result<bool> {
        let delivery = match (self.classes, self.span(name)?) {
            (0, None) => return Ok(false),
            (0, Some(span)) => Delivery::Shared(span),
            (count, None) => Delivery::Classes(count),
            _ => return Err(invalid!("Output can't set both '{REGION}' and '{CLASSIFICATION}'")),
        };
        let is_shared = matches!(delivery, Delivery::Shared(_));
        extras.get_or_insert_default().outputs.push((name.into(), delivery));
        Ok(is_shared)
    }
}
