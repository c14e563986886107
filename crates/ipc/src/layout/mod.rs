pub mod block;
pub mod fd_store;
pub mod identity;
pub mod limit;
pub mod member_table;
pub mod region;
pub mod schema;
