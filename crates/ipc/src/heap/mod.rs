pub mod directory;
pub mod extents;
pub mod free_list;
pub mod guard;
pub mod rebuild;
pub mod segments;
