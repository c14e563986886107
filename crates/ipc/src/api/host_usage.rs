//! How much of the host's memory an arena has in use, for a program that shares it out.

use std::collections::HashMap;

use tensorferry_core::{Result, Wait};

use crate::Arena;
use crate::layout::member_table::MemberTable;

impl Arena {
    /// The bytes in use. It takes no lock, so blocks that were just released may still count.
    #[doc(hidden)]
    pub fn host_bytes_used(&self) -> u64 {
        self.member.region.header().pools[0].used.get()
    }

    /// Frees what was released, and returns the bytes that each process holds.
    #[doc(hidden)]
    pub fn host_bytes_by_pid(&self, wait: Wait) -> Result<HashMap<u32, u64>> {
        let region = &self.member.region;
        self.member.lock(wait)?.reap()?;
        let mut held = HashMap::new();
        for block in region.blocks().filter(|it| it.kind().is_live() && !it.is_on_device()) {
            for slot in block.holders() {
                *held.entry(MemberTable(region).pid(slot)).or_default() += block.len();
            }
        }
        Ok(held)
    }
}
