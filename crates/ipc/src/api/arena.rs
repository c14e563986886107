//! The arena as its users see it.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tensorferry_core::{
    DType, Device, Error, Layout, Result, Storage, Stream, Tensor, Wait, release_parked,
};

use crate::layout::block::Kind;
use crate::layout::identity::Identity;
use crate::layout::limit::default_limit;
use crate::layout::member_table::{MemberId, MemberTable, Role};
use crate::member::growth::can_share;
use crate::member::hold::Hold;
use crate::member::janitor::settle_devices;
use crate::member::reserve::Request;
use crate::member::state::{Member, Members};
use crate::message::builder::Bytes;
use crate::message::placement::{Placement, Purpose};
use crate::storage::sharing::Sharing;
use crate::{Copying, Flavor, MessageBuilder, Reader, Value};

/// Memory that processes share, and that outlives any one of them.
///
/// A forked child is a member of all its parent's arenas. A clone is another handle to the same
/// arena, which ends with the last handle, queue and tensor of its last member.
#[derive(Clone)]
pub struct Arena {
    pub(crate) member: Arc<Member>,
}

/// What an arena holds, over all its members, on one device or on all.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Tensor payload that is held, queued or stored.
    pub live_bytes: u64,
    /// Memory taken from the system: all that is in use, and what is kept warm for reuse.
    pub reserved_bytes: u64,
    /// Tensor bytes copied so far. A detour through the host counts twice, there.
    pub copied_bytes: u64,
    /// Living processes.
    pub members: usize,
}

/// This process's default arena, made on first use.
pub fn default_arena() -> Result<Arena> {
    let mut members = Members::lock();
    let member = match &members.default {
        Some(member) => member.clone(),
        None => members.create(default_limit())?,
    };
    members.default = Some(member.clone());
    Ok(Arena { member })
}

impl Arena {
    /// An arena limited to half the lesser of the machine's memory and its control group's, and to
    /// half of each device's.
    pub fn new() -> Result<Self> {
        Ok(Self { member: Members::lock().create(default_limit())? })
    }

    /// An arena that takes at most `bytes` from the system for tensors and messages, and as much
    /// from each device.
    pub fn with_limit(bytes: u64) -> Result<Self> {
        let member = Members::lock().create(bytes)?;
        member.region.header().read_mostly.stated_limit.set(bytes);
        Ok(Self { member })
    }

    /// The limit in bytes.
    pub fn limit(&self) -> u64 {
        self.member.region.limit()
    }

    /// The limit on one device, in bytes.
    pub fn device_limit(&self, device: Device) -> Result<u64> {
        let pool_id = self.member.pool_for(device, Wait::FOREVER)?;
        Ok(self.member.region.header().pools[pool_id.index].limit.get())
    }

    /// Changes that limit for all members. What the arena has already taken, it keeps while in use.
    pub fn set_device_limit(&self, device: Device, bytes: u64) -> Result<()> {
        if device.is_host() {
            return Err(Error::Invalid("the host's limit is set when an arena is made".into()));
        }
        let pool_id = self.member.pool_for(device, Wait::FOREVER)?;
        self.member.region.header().pools[pool_id.index].limit.set(bytes.max(1));
        Ok(())
    }

    /// A tensor in the arena, with unspecified contents. Sending it copies nothing.
    ///
    /// On a device that cannot share its memory it is private instead, and is copied when sent.
    pub fn empty(&self, shape: &[usize], dtype: DType, device: Device) -> Result<Tensor> {
        self.allocate(Layout::contiguous(shape, dtype)?, device, Sharing::Explicit, Wait::FOREVER)
    }

    /// The same value with its tensors in the arena. Those already there are not copied.
    pub fn share(&self, value: impl Into<Value>) -> Result<Value> {
        let mut builder = MessageBuilder::new(self);
        value.into().write(&mut builder)?;
        self.share_message(&builder, Wait::FOREVER, Value::read)?
    }

    /// Reaps dead members, then counts.
    pub fn stats(&self) -> Result<Stats> {
        self.count(None, Wait::FOREVER)
    }

    /// The same for one device, or for the host alone.
    pub fn device_stats(&self, device: Device) -> Result<Stats> {
        self.count(Some(device), Wait::FOREVER)
    }

    #[doc(hidden)]
    pub fn allocate(
        &self,
        layout: Layout,
        device: Device,
        sharing: Sharing,
        wait: Wait,
    ) -> Result<Tensor> {
        let storage = match layout.nbytes() {
            0 => Storage::empty(device),
            len if !can_share(device) => {
                let stream = device.current_stream();
                wait.run(|| Storage::allocate(&stream, len))?
            }
            len => {
                release_parked(false, wait);
                let pool_id = self.member.pool_for(device, wait)?;
                let request = Request { kind: Kind::Data, payload: len as u64, pool_id };
                let hold = self.member.reserve(&[request], wait)?.into_hold();
                self.member.region.block(hold.block)?.set_sharing(sharing);
                let storage = |hold: Hold| hold.into_received(None, &mut Vec::new(), wait);
                self.member.open_blocks([hold].into(), &[], storage, wait)?.remove(0)
            }
        };
        Tensor::new(storage, 0, layout)
    }

    /// A finished, contiguous copy of `source` on `device`, counted in [`Stats::copied_bytes`].
    #[doc(hidden)]
    pub fn snapshot(&self, source: &Tensor, device: Device) -> Result<Tensor> {
        let copy = self.empty(source.shape(), source.dtype(), device)?;
        copy.copy_from(source)?;
        let mut pool = 0;
        if !device.is_host() {
            device.current_stream().synchronize()?;
            if can_share(device) {
                pool = self.member.pool_for(device, Wait::FOREVER)?.index;
            }
        }
        self.member.count_copy(pool, source.nbytes());
        Ok(copy)
    }

    /// Lets `read` rebuild a builder with its tensors in the arena.
    #[doc(hidden)]
    pub fn share_message<T>(
        &self,
        builder: &MessageBuilder,
        wait: Wait,
        read: impl FnOnce(&mut Reader) -> T,
    ) -> Result<T> {
        let member = &self.member;
        let placement = Placement::plan(builder, Purpose::Share, Copying::IfNeeded, wait)?;
        let mut reservation = member.reserve(&placement.requests().collect::<Vec<_>>(), wait)?;
        let holds = reservation.take_holds(placement.copies.len());
        wait.run(|| {
            let busy = placement.fill_from_devices(member, &holds, &builder.streams)?;
            busy.iter().filter(|_| !placement.staging.is_empty()).try_for_each(Stream::synchronize)
        })?;
        let mut views = Bytes::new();
        placement.write_views(&mut views);
        let blocks = placement.shared.into_iter().chain(holds).collect();
        let storages = member.open_blocks(blocks, &placement.staging, Hold::into_storage, wait)?;
        let queues = builder.queues.clone();
        Ok(read(&mut Reader {
            arena: self,
            tokens: &builder.tokens,
            views: &views,
            storages,
            queues,
            queues_read: 0,
            files: Vec::new(),
            _file_holds: Vec::new(),
            is_stored: false,
        }))
    }

    #[doc(hidden)]
    pub fn count(&self, device: Option<Device>, wait: Wait) -> Result<Stats> {
        let region = &self.member.region;
        self.member.ensure_janitor();
        let settle = || settle_devices(wait.with_timeout(Some(Duration::from_millis(250))));
        match settle()
            .and_then(|()| self.member.clean_up(wait.with_timeout(Some(Duration::from_secs(1)))))
        {
            // A member was stopped with the lock: just when one wants to look.
            Ok(()) | Err(Error::Timeout(_)) => {}
            Err(error) => return Err(error),
        }
        let (all, table) = (&region.header().pools, MemberTable(region));
        let pools = match device {
            None => &all[..],
            Some(device) if device.is_host() => &all[..1],
            Some(device) => {
                region.pool_of(&Identity::of(device)?).map_or(&[][..], |it| &all[it..=it])
            }
        };
        let pools = || pools.iter().take_while(|pool| pool.limit.get() != 0);
        let slots = if device.is_none_or(Device::is_host) { table.slots() } else { &[] };
        let copies =
            pools().map(|it| &it.copied_bytes).chain(slots.iter().map(|it| &it.copied_bytes));
        Ok(Stats {
            live_bytes: pools().map(|pool| pool.live_bytes.get()).sum(),
            reserved_bytes: pools().map(|pool| pool.reserved.get()).sum(),
            copied_bytes: copies.map(|count| count.get()).sum(),
            members: table.count(Role::Member),
        })
    }

    /// The arena that has the tensor's elements, if any does.
    #[doc(hidden)]
    pub fn containing(tensor: &Tensor) -> Option<Self> {
        let members = Members::lock().living();
        let member = members.into_iter().find(|member| Hold::of(member, tensor).is_some())?;
        Some(Self { member })
    }

    /// The arena in which others see the writes to a tensor that is sent as `flavor`, if any.
    #[doc(hidden)]
    pub fn sharing(tensor: &Tensor, flavor: Flavor) -> Option<Self> {
        let arena = Self::containing(tensor)?;
        let (hold, _) = Hold::of(&arena.member, tensor)?;
        let sharing = arena.member.region.block(hold.block).ok()?.sharing();
        (!flavor.is_by_value() || sharing == Sharing::Explicit).then_some(arena)
    }

    /// Whether a tensor keeps some of an arena's memory, shared or not.
    #[doc(hidden)]
    pub fn is_kept_by(tensor: &Tensor) -> bool {
        let members = Members::lock().living();
        members.iter().any(|it| Hold::of(it, tensor).is_some() || Hold::is_behind(it, tensor))
    }

    /// This process's slot in the member table, and a number that no other member has had lately.
    #[doc(hidden)]
    pub fn member_id(&self) -> Result<(usize, u32)> {
        self.member.id().map(|id| (id.slot().unwrap_or(0), id.0))
    }

    #[doc(hidden)]
    pub fn member_lives(&self, id: u32) -> bool {
        MemberTable(&self.member.region).lives(MemberId(id))
    }

    #[doc(hidden)]
    pub fn is_default(&self) -> bool {
        Members::lock().default.as_ref().is_some_and(|it| Arc::ptr_eq(it, &self.member))
    }

    #[doc(hidden)]
    pub fn make_default(&self) {
        Members::lock().default = Some(self.member.clone());
    }

    /// The same for two handles exactly when they are equal.
    #[doc(hidden)]
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.member) as usize
    }

    pub(crate) fn check_owns(&self, other: &Self) -> Result<()> {
        let text = "a queue or an arena can travel only through a queue of that same arena";
        if self == other { Ok(()) } else { Err(Error::Invalid(text.into())) }
    }
}

impl PartialEq for Arena {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Arena {}

impl fmt::Debug for Arena {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Arena(limit={})", self.limit())
    }
}
