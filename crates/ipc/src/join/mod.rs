pub mod keeper;
pub mod rendezvous;
pub mod ticket;
