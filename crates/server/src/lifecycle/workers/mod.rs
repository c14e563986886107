//! A model's workers, from their start to their last reply.

pub mod launch;
pub mod pool;
mod supervisor;
pub mod warmup;
pub mod worker;
