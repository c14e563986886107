pub mod descriptor;
pub mod fd_passing;
pub mod file_lock;
pub mod futex;
pub mod lock;
pub mod signal;
pub mod socket_name;
pub mod word;
