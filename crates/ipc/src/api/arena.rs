//! The arena as its users see it.

use std::sync::Arc;
use std::{env, fmt};

use tensorferry_core::{
    DType, Device, Error, Layout, Result, Storage, Tensor, Wait, parse_size, release_parked,
};

use super::Value;
use crate::heap::Request;
use crate::layout::{Kind, MemberId, Sharing, check_limit};
use crate::member::{Hold, Member, Members, can_share};
use crate::message::{MessageBuilder, Reader, open_blocks};
use crate::storage::{
    Flavor, find_hold, hold_behind_mapping, hold_of, into_received, unwritten_hold,
};

/// Memory that processes share, and that outlives any one of them.
///
/// A forked child is a member of all its parent's arenas. A clone is another handle to the same
/// arena, which ends with the last handle, queue and tensor of its last member.
#[derive(Clone)]
pub struct Arena {
    pub(crate) member: Arc<Member>,
}

const LIMIT_VARIABLE: &str = "TENSORFERRY_ARENA_LIMIT";

/// This process's default arena, made on first use. The environment variable
/// `TENSORFERRY_ARENA_LIMIT` sets its limit, as a number of bytes or with a unit such as `4GiB`.
pub fn default_arena() -> Result<Arena> {
    let mut members = Members::lock();
    let member = match &members.default {
        Some(member) => member.clone(),
        None => members.create(limit_from_environment()?)?,
    };
    members.default = Some(member.clone());
    Ok(Arena { member })
}

fn limit_from_environment() -> Result<Option<u64>> {
    let Some(text) = env::var_os(LIMIT_VARIABLE).filter(|it| !it.is_empty()) else {
        return Ok(None);
    };
    let invalid = |reason: &dyn fmt::Display| {
        Error::Invalid(format!("{LIMIT_VARIABLE} is {text:?}: {reason}"))
    };
    let limit = text.to_str().and_then(parse_size);
    let limit = limit.ok_or_else(|| invalid(&"give a number of bytes, or a size such as 4GiB"))?;
    check_limit(limit).map_err(|error| invalid(&error))?;
    Ok(Some(limit))
}

impl Arena {
    /// An arena limited to half the lesser of the machine's memory and its control group's, and to
    /// half of each device's.
    pub fn new() -> Result<Self> {
        Ok(Self { member: Members::lock().create(None)? })
    }

    /// An arena that takes at most `bytes` from the system for tensors and messages, and as much
    /// from each device.
    pub fn with_limit(bytes: u64) -> Result<Self> {
        Ok(Self { member: Members::lock().create(Some(bytes))? })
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

    /// Returns the value with its tensors in the arena. Those already there are not copied.
    pub fn share(&self, value: impl Into<Value>) -> Result<Value> {
        value.into().into_message(&self.member)?.share(Wait::FOREVER, Value::read)?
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
                let request = Request::new(Kind::Data, len, pool_id);
                let hold = self.member.reserve(&[request], wait)?.into_hold();
                hold.block()?.set_sharing(sharing);
                let storage = |hold: Hold| into_received(hold, None, &mut Vec::new(), wait);
                open_blocks(&self.member, [hold].into(), &[], storage, wait)?.remove(0)
            }
        };
        Tensor::new(storage, 0, layout)
    }

    /// A finished, contiguous copy of `source` on `device`, counted in the arena's `copied_bytes`.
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

    /// Lets `read` rebuild a message with its tensors in the arena.
    #[doc(hidden)]
    pub fn share_message<T>(
        &self,
        builder: &MessageBuilder,
        wait: Wait,
        read: impl FnOnce(&mut Reader) -> T,
    ) -> Result<T> {
        self.member.check_same(builder.member)?;
        builder.share(wait, read)
    }

    /// The arena that has the tensor's elements, if any does.
    #[doc(hidden)]
    pub fn containing(tensor: &Tensor) -> Option<Self> {
        find_hold(tensor).map(|(hold, _)| Self { member: hold.member.clone() })
    }

    /// The arena in which others see the writes to a tensor that is sent as `flavor`, if any.
    #[doc(hidden)]
    pub fn sharing(tensor: &Tensor, flavor: Flavor) -> Option<Self> {
        let (hold, _) = find_hold(tensor)?;
        let sharing = hold.block().ok()?.sharing();
        let is_shared = !flavor.is_by_value() || sharing == Sharing::Explicit;
        is_shared.then(|| Self { member: hold.member.clone() })
    }

    /// The arena of a stored tensor that this process has not written, if it is one.
    #[doc(hidden)]
    pub fn storing(tensor: &Tensor) -> Option<Self> {
        let members = Members::lock().living();
        let member = members.into_iter().find(|it| unwritten_hold(it, tensor).is_some())?;
        Some(Self { member })
    }

    /// Whether a tensor keeps some of an arena's memory, shared or not.
    #[doc(hidden)]
    pub fn is_kept_by(tensor: &Tensor) -> bool {
        let members = Members::lock().living();
        let is_mapped = |member| hold_behind_mapping(member, tensor).is_some();
        members.iter().any(|member| hold_of(member, tensor).is_some() || is_mapped(member))
    }

    /// This process's slot in the member table, and a number that no other member has had lately.
    #[doc(hidden)]
    pub fn member_id(&self) -> Result<(usize, u32)> {
        self.member.id().map(|id| (id.slot().unwrap_or(0), id.0))
    }

    #[doc(hidden)]
    pub fn member_lives(&self, id: u32) -> bool {
        self.member.region.members().lives(MemberId(id))
    }

    /// Holds this process and its later children to the share of the model with this name.
    #[doc(hidden)]
    pub fn set_tenant(&self, name: Option<&str>) {
        self.member.set_tenant(name);
    }

    #[doc(hidden)]
    pub fn is_default(&self) -> bool {
        Members::lock().default.as_ref().is_some_and(|it| Arc::ptr_eq(it, &self.member))
    }

    #[doc(hidden)]
    pub fn make_default(&self) {
        Members::lock().default = Some(self.member.clone());
    }

    /// A number that two handles share exactly when they are equal.
    #[doc(hidden)]
    pub fn identity(&self) -> usize {
        self.member.key()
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
