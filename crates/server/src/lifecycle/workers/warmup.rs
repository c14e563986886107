//! `model_warmup`: requests that each worker runs before it gets any of a client's.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::Read;
use std::path::Path;

use tensorferry_protocol::config::Config;
use tensorferry_protocol::schema::ModelWarmup;
use tensorferry_protocol::schema::model_warmup::Input;
use tensorferry_protocol::schema::model_warmup::input::InputDataType;
use tensorferry_protocol::{DataType, Request, Result, Signature, Tensor, invalid};

use super::worker::Worker;
use crate::base::{POLL_INTERVAL, Shared};
use crate::process::Wait;
use crate::wire::{Notice, Order, Payload, Progress, Reply, WARMUP_BATCH, payload};

/// Apart from the numbers that the scheduler will give this worker.
const FIRST_REQUEST: u64 = 1 << 62;

/// Each item of a sample's batch is a request, which takes memory however small its tensors are.
const MAX_BATCH: usize = 16384;

/// An instance that has been initialised and has not yet been given to its scheduler.
pub struct Warmup<'a> {
    pub shared: &'a Shared,
    pub config: &'a Config,
    pub signature: &'a Signature,
    pub initial_state: &'a [Tensor<Payload>],
    /// The model's folder.
    pub folder: &'a Path,
    pub worker: &'a Worker,
    pub wait: &'a Wait<'a>,
}

impl Warmup<'_> {
    pub fn run(&self) -> Result<(), String> {
        let mut numbers = FIRST_REQUEST..;
        // As in Triton, a sample with no batch size is passed over.
        for sample in self.config.settings.model_warmup.iter().filter(|it| it.batch_size > 0) {
            let failed = |cause| format!("failed to run warmup sample '{}': {cause}", sample.name);
            for _ in 0..sample.count.max(1) {
                let requests = numbers.by_ref().take(sample.batch_size as usize);
                let requests = requests.map(|number| Ok((number, self.request(sample)?)));
                let requests = requests.collect::<Result<_>>().map_err(|it| failed(it.message))?;
                if self.shared.options.check_only {
                    break;
                }
                self.execute(requests).map_err(failed)?;
            }
        }
        Ok(())
    }

    /// One of the sample's requests. An input that is not declared is a sequence's control
    /// or state.
    fn request(&self, sample: &ModelWarmup) -> Result<Request<Payload>> {
        let (model, most) =
            (&self.signature.model, self.signature.max_batch_size.clamp(1, MAX_BATCH));
        if sample.batch_size as usize > most {
            return Err(invalid!("its batch_size must be at most {most}"));
        }
        let (mut request, mut controls) = (Request::default(), Vec::new());
        for (name, input) in &sample.inputs {
            let datatype = DataType::from_number(input.data_type)
                .ok_or_else(|| invalid!("input '{name}' must specify 'data_type'"))?;
            let batch: &[i64] = if self.signature.max_batch_size > 0 { &[1] } else { &[] };
            let tensor = Tensor::input(
                name.clone(),
                datatype.name(),
                &[batch, &input.dims].concat(),
                input,
            )?;
            match self.signature.input(name) {
                Some(_) => request.inputs.push(tensor),
                None => controls.push(tensor),
            }
        }
        self.signature.admit(&mut request)?;
        let (mut request, inputs) = request.take_inputs();
        for input in inputs.into_iter().chain(controls) {
            let bytes = self.elements(&input)?;
            request.inputs.push(Payload::of_input(
                &self.shared.arena,
                model,
                input.with(bytes.into()),
            )?);
        }
        for state in self.initial_state.iter().filter(|it| !sample.inputs.contains_key(&it.name)) {
            let mut state = state.clone();
            state.data.mark_shared();
            request.inputs.push(state);
        }
        Ok(request)
    }

    fn elements(&self, input: &Tensor<&Input>) -> Result<Vec<u8>> {
        let size = input.datatype.size();
        let len = input.count().saturating_mul(size.unwrap_or(size_of::<u32>()));
        let reserve = |len| {
            // Too much for the arena is an error at once. The heap may promise it, and then kill.
            payload::allocate(&self.shared.arena, input, len)?;
            let mut bytes = Vec::new();
            let reserved = bytes.try_reserve_exact(len).map(|()| bytes);
            reserved.map_err(|error| invalid!("input '{}': {error}", input.name))
        };
        match &input.data.input_data_type {
            Some(InputDataType::ZeroData(_)) => {
                let mut bytes = reserve(len)?;
                bytes.resize(len, 0);
                Ok(bytes)
            }
            Some(InputDataType::RandomData(_)) => Ok(random(input.datatype, len, reserve(len)?)),
            Some(InputDataType::InputDataFile(name)) => {
                let file = self.folder.join("warmup").join(name);
                let unreadable = |error| invalid!("{}: {error}", file.display());
                let metadata = fs::metadata(&file).map_err(unreadable)?;
                if !metadata.is_file() {
                    return Err(invalid!("{} is not a regular file", file.display()));
                }
                let len = if size.is_some() { len } else { metadata.len() as usize };
                let mut bytes = reserve(len)?;
                let read =
                    File::open(&file).and_then(|it| it.take(len as u64).read_to_end(&mut bytes));
                read.map(|_| bytes).map_err(unreadable)
            }
            None => Err(invalid!(
                "input '{}' must have zero_data, random_data or input_data_file",
                input.name
            )),
        }
    }

    /// Waits until `execute` has returned and each request has ended.
    fn execute(&self, requests: Vec<(u64, Request<Payload>)>) -> Result<(), String> {
        let (address, clock) = (&self.worker.process.address, &self.shared.clock);
        let (mut open, mut has_returned) = (requests.len(), false);
        address
            .orders
            .send(&Order::Execute(WARMUP_BATCH, requests), Some(10 * POLL_INTERVAL))
            .map_err(|error| payload::failure(error).message)?;
        let limit = self.shared.options.execute_timeout();
        let mut answered = clock.now();
        while open > 0 || !has_returned {
            self.wait.check().map_err(|it| it.to_string())?;
            if let Some(limit) = limit.filter(|&limit| clock.since(answered) > limit) {
                return Err(format!("execute timed out after {limit:?} (--execute-timeout-secs)"));
            }
            let reply =
                self.worker.recv(POLL_INTERVAL).map_err(|how| format!("the worker {how}"))?;
            let Some(Reply::Answers(answers, progress)) = reply else { continue };
            answered = clock.now();
            has_returned |= matches!(progress, Some(Progress::Returned | Progress::Finished(_)));
            for answer in answers {
                let request = answer.request;
                if let Some(Err(failure)) = answer.outcome {
                    return Err(failure.message);
                } else if answer.last {
                    open -= 1;
                } else {
                    let credit = Notice::Credit { request, cost: answer.cost() };
                    address.notices.send_control(&credit).map_err(|error| error.to_string())?;
                }
            }
        }
        Ok(())
    }
}

/// Bytes that are elements of the type: numbers that are finite, or empty strings.
fn random(datatype: DataType, len: usize, mut bytes: Vec<u8>) -> Vec<u8> {
    let hasher = BuildHasherDefault::<DefaultHasher>::default();
    bytes.extend((0u64..).flat_map(|it| hasher.hash_one(it).to_le_bytes()).take(len));
    let mask = match datatype {
        DataType::Bytes => 0,
        DataType::Bool => 1,
        // The exponent's highest bit.
        DataType::Fp16 | DataType::Bf16 | DataType::Fp32 | DataType::Fp64 => !0x40,
        _ => !0,
    };
    let size = datatype.size().unwrap_or(1);
    bytes.chunks_mut(size).for_each(|element| element[size - 1] &= mask);
    bytes
}
