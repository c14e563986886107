//! References to a shared host tensor that keep nothing alive, and that any member can follow.
//!
//! A ticket must be fetched from its sender. Such a reference works after the sender has gone.

use std::hash::{BuildHasher, RandomState};

use tensorferry_core::{Error, Result, Tensor, Wait};

use super::Arena;
use crate::layout::Kind;
use crate::member::{Hold, Members};
use crate::message::View;
use crate::storage::{hold_of, into_storage};
use crate::sys::{Bytes, Futex, decode, encode};

impl Arena {
    /// The bytes for [`upgrade`].
    #[doc(hidden)]
    pub fn downgrade(&self, tensor: &Tensor) -> Result<Vec<u8>> {
        let found = hold_of(&self.member, tensor).filter(|_| tensor.device().is_host());
        let (hold, offset) =
            found.ok_or_else(|| Error::Invalid(format!("{tensor:?} is not in the arena")))?;
        let block = hold.block()?;
        // The mark tells this block from a later one in its record, which starts with none.
        block.stamp.replace(0, RandomState::new().hash_one(hold.id) as u32 | 1);
        let mut bytes = Bytes::new();
        encode(&mut bytes, &(hold.start, block.stamp.get()));
        View::within(hold.id, offset, tensor).write(&mut bytes);
        Ok(bytes.into_vec())
    }
}

/// The tensor, if it still lives in an arena that this process is a member of.
pub fn upgrade(mut bytes: &[u8], wait: Wait) -> Result<Option<Tensor>> {
    let (start, mark): (u64, u32) = decode(&mut bytes)?;
    let view = View::read(&mut bytes)?;
    let members = Members::lock().living();
    for member in members.iter().filter(|member| member.slot().is_some()) {
        let guard = member.lock(wait)?;
        if let Ok(block) = member.region.block(view.block.unwrap_or(0))
            && (block.kind(), block.start.get(), block.stamp.get()) == (Kind::Data, start, mark)
        {
            let hold = Hold::acquire(member, &guard, block);
            drop(guard);
            return view.over(into_storage(hold)?).map(Some);
        }
    }
    Ok(None)
}
