//! What travels, what is copied, and how it is written and read.

mod builder;
mod entry;
mod placement;
mod reader;
mod repitch;
mod view;
mod write;

pub use builder::{MessageBuilder, Token};
pub use entry::EntryWriter;
pub use placement::{CopyPlan, Copying, Placement, Purpose};
pub use reader::{ReadOnly, Reader, open_blocks};
pub use repitch::repitch;
pub use view::{HostStaging, View};
pub use write::Written;
