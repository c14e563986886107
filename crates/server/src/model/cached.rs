//! One model's part of the response cache.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use tensorferry::Arena;
use tensorferry_protocol::config::Config;
use tensorferry_protocol::sequence::SequenceId;
use tensorferry_protocol::{Request, Response, Result, Signature};

use crate::base::cache::{Cache, Key};
use crate::base::{Level, Shared, block_if_large};
use crate::wire::Payload;

/// Dropping it removes its entries, so none outlives the load that made it.
pub struct ModelCache {
    cache: Arc<Cache>,
    /// It changes when the entries are removed, so that a request in flight cannot add a stale one.
    owner: AtomicU64,
}

/// The outcome of looking for a request, and the time that this took.
pub enum Lookup {
    Hit(Response<Payload>, Duration),
    Miss(Key, Duration),
}

impl ModelCache {
    /// For a model whose config asks for it, and whose answers depend only on each request.
    pub fn new(shared: &Shared, config: &Config, signature: &Signature) -> Option<Self> {
        config.settings.response_cache.filter(|it| it.enable)?;
        let why = match &shared.cache {
            _ if signature.decoupled => "it is decoupled",
            _ if config.sequences().is_some() => "it keeps state for sequences",
            None => "the server has no --cache-config=local,size=BYTES",
            Some(cache) => {
                return Some(Self { cache: cache.clone(), owner: cache.new_owner().into() });
            }
        };
        let warning = format_args!("response_cache of '{}' is ignored: {why}", signature.model);
        shared.log.write(Level::Warning, warning);
        None
    }

    /// `None` for a request that is not cached: one of a sequence, or with an input on a device.
    pub fn look_up(&self, request: &mut Request<Payload>, arena: &Arena) -> Result<Option<Lookup>> {
        if request.correlation_id.as_ref().and_then(SequenceId::of).is_some()
            || request.inputs.iter().any(|input| !input.data.is_on_host())
        {
            return Ok(None);
        }
        let started = Instant::now();
        let key = (self.owner.load(Relaxed), hash(request, arena)?);
        let Some(Response { parameters, outputs }) = self.cache.get(&key) else {
            return Ok(Some(Lookup::Miss(key, started.elapsed())));
        };
        let outputs = outputs.into_iter().map(|it| it.try_map(|it| Ok(Payload::Inline(it))));
        let response = Response { parameters, outputs: outputs.collect::<Result<_>>()? };
        Ok(Some(Lookup::Hit(response, started.elapsed())))
    }

    /// Keeps a copy of a response, if there is room to make one.
    pub fn insert(&self, key: Key, response: &mut Response<Payload>, arena: &Arena) {
        let bytes: usize = response.outputs.iter().map(|output| output.data.nbytes()).sum();
        if bytes > self.cache.capacity || key.0 != self.owner.load(Relaxed) {
            return;
        }
        let outputs = response.outputs.iter_mut().map(|output| {
            let copy = output.data.read(arena, Bytes::copy_from_slice)?;
            Ok(output.clone().with(copy))
        });
        if let Ok(outputs) = block_if_large(bytes / 32, || outputs.collect::<Result<_>>()) {
            self.cache.insert(key, Response { parameters: response.parameters.clone(), outputs });
        }
    }

    pub fn clear(&self) {
        self.cache.remove_all_of(self.owner.swap(self.cache.new_owner(), Relaxed));
    }
}

impl Drop for ModelCache {
    fn drop(&mut self) {
        self.clear();
    }
}

/// Of all that a response can depend on, in an order that the client's does not change. The hash
/// is cryptographic, since a collision would give one client the answer to another's request.
fn hash(request: &mut Request<Payload>, arena: &Arena) -> Result<[u8; 32]> {
    let mut parameters = Vec::from_iter(&request.parameters);
    parameters.sort_by_key(|it| &it.0);
    let mut outputs = Vec::from_iter(&request.outputs);
    outputs.sort();
    let mut inputs = Vec::new();
    for input in &mut request.inputs {
        let hash =
            |bytes: &[u8]| block_if_large(bytes.len() / 8, || *blake3::hash(bytes).as_bytes());
        let elements = input.data.read(arena, hash)?;
        inputs.push((&input.name, input.datatype, &input.shape, elements));
    }
    inputs.sort_by_key(|it| it.0);
    let all = postcard::to_stdvec(&(parameters, outputs, inputs)).expect("they are plain values");
    Ok(*blake3::hash(&all).as_bytes())
}
