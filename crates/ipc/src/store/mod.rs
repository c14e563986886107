pub mod init_guard;
pub mod version;
