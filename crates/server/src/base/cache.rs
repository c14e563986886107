//! The response cache that all models share. It drops the least recently used.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bytes::Bytes;
use hashlink::LinkedHashMap;
use tensorferry_protocol::Response;

use super::sync::locked;

/// What the map and the allocator take for an entry, and for each of its outputs and parameters.
const OVERHEAD: usize = 192;

/// An owner's number, and the hash of a request.
pub type Key = (u64, [u8; 32]);

pub struct Cache {
    pub capacity: usize,
    latest_owner: AtomicU64,
    contents: Mutex<Contents>,
}

#[derive(Default)]
struct Contents {
    /// Each with its size, the least recently used first.
    entries: LinkedHashMap<Key, (Response<Bytes>, usize)>,
    counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub entries: usize,
    pub bytes: usize,
    pub hits: u64,
    pub misses: u64,
    pub evictions: u64,
}

impl Cache {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, latest_owner: AtomicU64::new(0), contents: Mutex::default() }
    }

    /// A number that no entry has yet.
    pub fn new_owner(&self) -> u64 {
        self.latest_owner.fetch_add(1, Relaxed) + 1
    }

    pub fn get(&self, key: &Key) -> Option<Response<Bytes>> {
        let Contents { entries, counts } = &mut *locked(&self.contents);
        let found = entries.to_back(key).map(|entry| entry.0.clone());
        *if found.is_some() { &mut counts.hits } else { &mut counts.misses } += 1;
        found
    }

    /// Keeps a response, unless it is larger than the whole cache.
    pub fn insert(&self, key: Key, response: Response<Bytes>) {
        let described = postcard::experimental::serialized_size(&response).unwrap_or(usize::MAX);
        let parts = 1 + response.outputs.len() + response.parameters.len();
        let size = described.saturating_add(parts * OVERHEAD);
        if size > self.capacity {
            return;
        }
        let Contents { entries, counts } = &mut *locked(&self.contents);
        counts.bytes += size;
        counts.bytes -= entries.insert(key, (response, size)).map_or(0, |old| old.1);
        while counts.bytes > self.capacity
            && let Some((_, (_, size))) = entries.pop_front()
        {
            counts.bytes -= size;
            counts.evictions += 1;
        }
    }

    pub fn remove_all_of(&self, owner: u64) {
        let Contents { entries, counts } = &mut *locked(&self.contents);
        entries.retain(|key, (_, size)| {
            counts.bytes -= if key.0 == owner { *size } else { 0 };
            key.0 != owner
        });
    }

    pub fn counts(&self) -> Counts {
        let contents = locked(&self.contents);
        Counts { entries: contents.entries.len(), ..contents.counts }
    }
}
