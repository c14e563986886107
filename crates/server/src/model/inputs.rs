//! A request's way in: its inputs are checked, and put where the model's workers can read them.

use std::sync::Arc;

use bytes::Bytes;
use tensorferry::Device;
use tensorferry_protocol::http::Elements;
use tensorferry_protocol::{DataType, Request, Result, Span, Tensor};

use super::Model;
use super::call::Call;
use crate::base::{Charge, block_if_large};
use crate::wire::{INLINE_BYTES, Payload, dtype_of, host_bytes, payload};

impl Model {
    /// Checks a request whose elements have all been read, and starts it.
    pub fn call(self: Arc<Self>, mut request: Request<Bytes>) -> Result<Call> {
        self.signature.admit(&mut request)?;
        let (mut request, inputs) = request.take_inputs();
        let large = inputs.iter().map(|input| input.data.len()).filter(|&len| len > INLINE_BYTES);
        let mut charge = Charge::default();
        self.reserve(&mut charge, large.sum())?;
        for input in inputs {
            if let Some(span) = request.shared_input(&input.name) {
                request.inputs.push(self.read_shared(input, span)?);
                continue;
            }
            // Copying is far quicker than parsing.
            request.inputs.push(block_if_large(input.data.len() / 32, || {
                Payload::of_input(&self.shared.arena, &self.signature.model, input)
            })?);
        }
        Call::start(self, request)
    }

    /// Checks a request from another model or from the server's own process, and starts it.
    pub fn call_in_arena(self: Arc<Self>, mut request: Request<Payload>) -> Result<Call<Payload>> {
        self.signature.admit(&mut request)?;
        for input in &mut request.inputs {
            if matches!(&input.data, Payload::Tensor(it) if !self.takes_inputs_on(it.device())) {
                input.data = input.data.duplicate(&self.shared.arena, Some(Device::cpu()))?;
            }
        }
        self.check_share(host_bytes(&request.inputs))?;
        Call::start(self, request)
    }

    /// Whether an input may stay on that device.
    pub fn takes_inputs_on(&self, device: Device) -> bool {
        device.is_host()
            || self.scheduler().is_none()
            || self.input_backend == Some(device.device_type().name())
    }

    /// Parses an input's JSON, straight into the arena if it is large. `charge` is its request's.
    pub fn read_json(
        &self,
        charge: &mut Charge,
        input: Tensor<Elements>,
    ) -> Result<Tensor<Payload>> {
        let len = input.parsed_len()?;
        if len <= INLINE_BYTES {
            let mut bytes = Vec::with_capacity(len);
            input.parse_into(&mut bytes)?;
            return Ok(input.with(Payload::Inline(bytes.into())));
        }
        self.reserve(charge, len)?;
        let mut block = payload::allocate(&self.shared.arena, &input, len)?;
        input.parse_into(&mut block.as_mut())?;
        Ok(input.with(Payload::Tensor(block.into_tensor())))
    }

    /// Reads an input out of the client's shared memory, as it is now.
    pub fn read_shared<D>(&self, input: Tensor<D>, span: &Span) -> Result<Tensor<Payload>> {
        let (slice, input) = (self.regions.slice(span.clone())?, input.with(()));
        let (arena, name, len) = (&self.shared.arena, &self.signature.model, span.len);
        input.check_len(name, len)?;
        let device = slice.device();
        if let Some(dtype) = dtype_of(input.datatype)
            && !device.is_host()
            && self.takes_inputs_on(device)
        {
            let tensor = arena.empty(&input.shape, dtype, device).map_err(payload::failure)?;
            return slice.read(&tensor).map(|()| input.with(Payload::Tensor(tensor)));
        }
        if len <= INLINE_BYTES {
            let bytes =
                tensorferry::Tensor::from_vec(vec![0u8; len], &[len]).map_err(payload::failure)?;
            slice.read(&bytes)?;
            let bytes = bytes.to_vec::<u8>().map_err(payload::failure)?;
            input.check_elements(name, &bytes)?;
            return Ok(input.with(Payload::Inline(bytes.into())));
        }
        let mut charge = Charge::default();
        self.reserve(&mut charge, len)?;
        let tensor = payload::allocate(arena, &input, len)?.into_tensor();
        slice.read(&tensor)?;
        if input.datatype == DataType::Bytes {
            let bytes = Payload::Tensor(tensor).into_bytes(arena)?;
            return block_if_large(input.count(), || {
                Payload::of_input(arena, name, input.with(bytes))
            });
        }
        Ok(input.with(Payload::Tensor(tensor)))
    }
}
