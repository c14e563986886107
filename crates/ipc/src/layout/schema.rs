//! The structures in an arena's shared memory. Any change here needs a new [`LAYOUT_VERSION`].
//!
//! Fields marked *truth* are what recovery starts from; each changes by a single store. The other
//! fields are caches, which recovery rebuilds.

use crate::sys::{CachePadded, Lock, Shared, Signal, Word32, Word64, fd_passing};

pub const LAYOUT_VERSION: u64 = 4;

/// A block has one holder bit for each member slot, in this many words.
pub const HOLDER_WORDS: usize = 17;
pub const SLOTS: usize = HOLDER_WORDS * 64;

/// Size classes of free extents.
pub const CLASSES: usize = 640;

/// The host's pool, and one for each device.
pub const POOLS: usize = 33;

/// The host's heap is segment zero.
pub const SEGMENTS: usize = fd_passing::MAX_DESCRIPTORS + 1;

/// Chains of keys.
pub const BUCKETS: usize = 4096;

/// A queue has a bit for each of these signals. Members whose slots differ by this share one.
const WATCH_SIGNALS: usize = 64;

/// A position in the heap is a segment's number, shifted by this, plus an offset in the segment.
pub const SEGMENT_SHIFT: u32 = 46;

#[repr(C)]
pub struct Header {
    /// The magic, the layout version and the limit. They keep their place in every version.
    pub preamble: CachePadded<[Word64; 3]>,
    pub lock: CachePadded<Locks>,
    /// Each is zero, or its owner's id. See `heap/guard.rs`.
    pub queue_locks: [Isolated<Word32>; u64::BITS as usize],
    pub read_mostly: CachePadded<ReadMostly>,
    /// The first unused record, chained by `next_free`.
    pub spare: CachePadded<Word32>,
    /// Notified on a release, if `room_wanted` is set.
    pub room: CachePadded<Signal<Word32>>,
    /// For members that wait for several queues at once.
    pub watch_signals: [CachePadded<Signal<Word32>>; WATCH_SIGNALS],
    pub pools: [Pool; POOLS],
    pub segments: [Segment; SEGMENTS],
    pub slots: [Slot; SLOTS],
    pub directory: Directory,
}

#[repr(C)]
pub struct Locks {
    pub arena: Lock<Word32>,
    /// The queue locks that were taken since the arena's last was.
    pub queue_locks_used: Word64,
    /// Counts the queues ever made, so that they get the queue locks in turn.
    pub queues_made: Word32,
}

/// A value and an unused cache line, since processors fetch lines in pairs.
#[repr(C)]
pub struct Isolated<T>(CachePadded<T>, CachePadded<Word32>);

impl<T> std::ops::Deref for Isolated<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// Words that every call reads and few write.
#[repr(C)]
pub struct ReadMostly {
    /// *Truth.* How many holder words any member has ever used.
    pub holder_words: Word32,
    /// Moves whenever a holder bit is set without the lock.
    pub grants: Word32,
    pub room_wanted: Word32,
    /// *Truth.* The highest block number ever used.
    pub blocks: Word32,
    /// Some queue has no holder but is named by a message, which may be in that very queue.
    pub cycles_suspected: Word32,
    /// Milliseconds of the monotonic clock.
    pub reaped_at: Word64,
    pub trimmed_at: Word64,
    pub segments_trimmed_at: Word64,
    /// When the memory that was last given back had last been needed. Zero once it was missed.
    pub idle_since: Word64,
    /// How much longer than usual free memory stays warm.
    pub keep_warm_ms: Word64,
    /// Moves before any page is given back.
    pub trims: Word64,
    /// *Truth.* The limit that the arena was given, which holds for each device too. Zero for none.
    pub stated_limit: Word64,
    /// *Truth.* Numbers the segments, the revisions of the descriptor store, and files.
    pub last_serial: Word64,
    /// *Truth.* The descriptor store may have a descriptor that the segment table does not name.
    pub fd_store_is_stale: Word32,
    /// *Truth.* The descriptor of a `File` block may be waiting in the arena's socket.
    pub has_files: Word32,
    /// *Truth.* A `Linger`, and the time that the arena was given.
    pub linger: Word32,
    pub linger_ms: Word64,
    /// *Truth.* The id of the member that keeps the arena, or zero.
    pub keeper: Word32,
}

/// The entries that are kept under keys.
#[repr(C, align(64))]
pub struct Directory {
    /// Notified when a version is published, or an `InitGuard` ends.
    pub changed: Signal<Word32>,
    /// *Truth.* The highest version that was ever deleted. A new key starts above it.
    pub last_deleted: Word64,
    /// *Truth.* The first entry of each chain.
    pub buckets: [Word32; BUCKETS],
}

/// One device's heap.
#[repr(C, align(64))]
pub struct Pool {
    /// *Truth.* Zero until the pool is in use.
    pub limit: Word64,
    /// *Truth.* An `Identity`.
    pub identity: [Word64; 6],
    /// Bytes that are not cold. The limit bounds this.
    pub reserved: CachePadded<Word64>,
    /// Bytes in blocks.
    pub used: Word64,
    /// The payload of all `Data` blocks.
    pub live_bytes: Word64,
    /// For the host, each slot has this count instead.
    pub copied_bytes: Word64,
    pub quarantined: Word64,
    /// Bytes in warm extents that are worth giving back, and their minimum since the last trim.
    pub trimmable: Word64,
    pub idle: Word64,
    /// Bytes on their way from warm to cold.
    pub trimming: Word64,
    pub warm: FreeLists,
    pub cold: FreeLists,
}

impl Pool {
    /// How much of the limit is in no block.
    pub fn free_bytes(&self) -> u64 {
        self.limit.get().saturating_sub(self.used.get())
    }
}

/// A piece of a device's memory that the driver has exported.
#[repr(C)]
pub struct Segment {
    /// *Truth*, as are the next two. Zero if there is no such segment.
    pub len: Word64,
    pub serial: Word64,
    pub pool: Word32,
    /// A block was made in it since the last trim.
    pub used_lately: Word32,
}

#[repr(C)]
pub struct FreeLists {
    pub occupied: [Word64; CLASSES / 64],
    pub heads: [Word32; CLASSES],
}

#[repr(C, align(64))]
pub struct Slot {
    /// *Truth.* A `Role`.
    pub role: Word32,
    pub generation: Word32,
    /// For messages only: it means nothing in another PID namespace.
    pub pid: Word32,
    /// The model whose share of the arena this member uses, or zero.
    pub tenant: Word32,
    /// Summed over everyone who ever had the slot.
    pub copied_bytes: Word64,
    /// When it last found itself waiting in vain for room, in milliseconds.
    pub stalled_at: Word64,
}

/// One extent of the heap. Records refer to each other by number; zero is none.
#[repr(C, align(64))]
pub struct Record {
    /// *Truth.* A `Kind`.
    pub kind: Word32,
    /// How often queued messages, stored versions and subscriptions name this block.
    pub queued: Word32,
    /// *Truth*, unless the extent is warm: what lies between the other extents is warm.
    pub start: Word64,
    pub end: Word64,
    /// *Truth.* The bytes that were asked for.
    pub payload: Word64,
    /// *Truth.* The first holder word. The others are in a table of their own.
    pub holders: Word64,
    /// Neighbours by address.
    pub before: Word32,
    pub after: Word32,
    /// While the extent is a block, this is [`Record::home`].
    pub previous_free: Word32,
    pub next_free: Word32,
    /// *Truth.* For an entry, the next one in its queue or its chain of keys. For data, its
    /// `Sharing`. For a file, its serial number. For a loan, whether its
    /// lender has closed it.
    pub next_entry: Word32,
    /// *Truth.* For an entry, its fence. For device memory, when a holder was found dead, in
    /// milliseconds. For the host's, the mark of its weak references. Zero for none.
    pub stamp: Word32,
}

impl Record {
    /// One more than the number of a queue lock, if the block has only ever been sent under that.
    /// The lock then keeps it from being queued. Zero for any other block.
    pub fn home(&self) -> &Word32 {
        &self.previous_free
    }
}

/// The contents of a `Queue` block, which may also be a topic, a subscription or one direction of a
/// pipe. All that changes is in one cache line, so a waiting reader
/// gets the news of a message and its number in one transfer.
#[repr(C, align(64))]
pub struct QueueState {
    /// *Truth.* The oldest entry.
    pub head: Word32,
    pub tail: Word32,
    pub len: Word64,
    pub readable: Signal<Word32>,
    pub writable: Signal<Word32>,
    /// The header's `watch_signals` that the next message is to notify.
    pub watchers: Word64,
    /// *Truth.* A topic's number of its newest message, unless an entry has a higher one. A
    /// subscription's number of the last message that it took.
    pub position: Word64,
    /// *Truth.* The messages that a subscription missed, up to its position.
    pub dropped: Word64,
    /// For a pipe: whether the reader's socket has a byte, and the lock on changing that.
    pub socket_state: Word32,
    pub socket_lock: Lock<Word32>,
    /// *Truth.* A queue's bound or a topic's depth. Zero if none was given. It starts the second line.
    pub maxsize: Word64,
    /// *Truth.* Which of the header's `queue_locks` it has.
    pub lock_number: Word32,
    pub role: QueueRole,
}

const _: () = assert!(std::mem::offset_of!(QueueState, maxsize) == 64);

/// What makes a queue a topic or a subscription. It is all zero for any other.
#[repr(C)]
pub struct QueueRole {
    /// *Truth.*
    pub is_topic: Word32,
    /// *Truth.* A subscription's topic, which it keeps alive as a message would.
    pub topic: Word32,
    /// A topic's first subscription, or a subscription's next.
    pub next_subscription: Word32,
    /// The entry at a subscription's position, if that is still in the topic. Zero for unknown.
    pub last_taken: Word32,
}

// SAFETY: made of words and padding, and aligned to 64.
unsafe impl Shared for Header {}
// SAFETY: as above.
unsafe impl Shared for Record {}
// SAFETY: as above.
unsafe impl Shared for QueueState {}
