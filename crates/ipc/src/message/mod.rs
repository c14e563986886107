pub mod builder;
pub mod copy;
pub mod entry;
pub mod placement;
pub mod repitch;
