//! A C table as a backend.

use std::ffi::{CStr, c_char, c_void};
use std::mem::{self, offset_of};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr;

use tensorferry_abi::*;

use super::wire::{read_properties, read_text};
use crate::driver::backend::missing;
use crate::{
    Abilities, Address, Backend, Callback, Error, Loan, LoanHandle, Properties, RawEvent,
    RawStream, Result, Rows, Transfer,
};

/// A backend behind the C interface.
pub struct Plugin {
    table: TfPlugin,
    name: String,
    torch_name: Option<String>,
    abilities: Abilities,
}

impl Plugin {
    /// Checks a table, which may be shorter or longer than ours.
    ///
    /// # Safety
    /// `theirs` is null, or a table that keeps to the header of its own version.
    pub unsafe fn new(theirs: *const TfPlugin) -> Result<Self> {
        let refuse = |reason: String| Err(Error::Device(reason));
        if theirs.is_null() {
            return refuse("it gave no table".into());
        }
        // SAFETY: every version starts with these fields.
        let (size, major, minor) =
            unsafe { ((*theirs).size, (*theirs).abi_major, (*theirs).abi_minor) };
        if major != TF_ABI_MAJOR {
            return refuse(format!(
                "it was built for plug-in interface {major}.{minor}, and this tensorferry has \
                 {TF_ABI_MAJOR}.{TF_ABI_MINOR}"
            ));
        }
        if size < offset_of!(TfPlugin, set_device) || size % align_of::<TfPlugin>() != 0 {
            return refuse(format!("its table's size is {size}; set it to sizeof(TfPlugin)"));
        }
        // SAFETY: zeroes are a table with nothing in it, and theirs has `size` bytes.
        let table = unsafe {
            let mut table: TfPlugin = mem::zeroed();
            let len = size.min(size_of::<TfPlugin>());
            ptr::copy_nonoverlapping(theirs.cast::<u8>(), (&raw mut table).cast(), len);
            table
        };
        // SAFETY: the header asks for null or a string.
        let [name, torch_name] = [table.name, table.torch_name].map(|it| unsafe { text(it) });
        Ok(Self {
            abilities: abilities_of(&table)?,
            table,
            name: name.unwrap_or_default(),
            torch_name,
        })
    }

    #[cold]
    fn failure(&self, function: &str, status: TfStatus, error: &TfError) -> Error {
        let reason = match read_text(&error.text) {
            reason if reason.is_empty() => format!("{}: {function} failed ({status})", self.name),
            reason => reason,
        };
        if status == TF_OUT_OF_MEMORY { Error::OutOfMemory(reason) } else { Error::Device(reason) }
    }
}

/// # Safety
/// `text` is null or a C string.
unsafe fn text(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches for the string.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

fn abilities_of(table: &TfPlugin) -> Result<Abilities> {
    macro_rules! present {
        ($($function:ident)*) => { [$(table.$function.map(|_| stringify!($function))),*] };
    }
    let present = present!(device_count properties allocate free copy device_of copy_rows copy_peer
        create_stream destroy_stream query_stream synchronize_stream synchronize launch_callback
        create_event destroy_event record_event wait_event query_event synchronize_event
        elapsed_time create_segment map_segment unmap_segment lend borrow give_back pin unpin);
    Abilities::of(|function| present.contains(&Some(function)))
}

/// Calls a function that can fail. With `=> initial`, its last argument is where the result goes.
macro_rules! call {
    ($this:ident.$function:ident($($argument:expr),*) => $initial:expr) => {{
        let mut result = $initial;
        call!($this.$function($($argument,)* &raw mut result)).map(|()| result)
    }};
    ($this:ident.$function:ident($($argument:expr),*)) => {{
        let name = stringify!($function);
        let function = $this.table.$function.ok_or_else(|| missing(&$this.name, name))?;
        let mut error = TfError { text: [0; _] };
        // SAFETY: the table keeps to the header, whose rules for callers are the trait's.
        match unsafe { function($this.table.state, $($argument,)* &raw mut error) } {
            TF_OK => Ok(()),
            status => Err($this.failure(name, status, &error)),
        }
    }};
}

/// Calls a function that cannot fail, if the table has it.
macro_rules! tell {
    ($this:ident.$function:ident($($argument:expr),*)) => {
        // SAFETY: as above.
        $this.table.$function.map(|function| unsafe { function($this.table.state, $($argument),*) })
    };
}

impl Backend for Plugin {
    fn name(&self) -> &str {
        &self.name
    }

    fn abilities(&self) -> Abilities {
        self.abilities
    }

    fn dlpack_device_type(&self) -> u32 {
        Some(self.table.dlpack_device_type).filter(|&it| it != 0).unwrap_or(12)
    }

    fn torch_name(&self) -> Option<&str> {
        self.torch_name.as_deref()
    }

    fn device_count(&self) -> Result<u32> {
        call!(self.device_count() => 0)
    }

    fn properties(&self, device: u32) -> Result<Properties> {
        // SAFETY: it is all integers.
        let blank = TfProperties { size: size_of::<TfProperties>(), ..unsafe { mem::zeroed() } };
        call!(self.properties(device) => blank).map(|it| read_properties(&it))
    }

    fn allocate(&self, device: u32, len: usize) -> Result<Address> {
        call!(self.allocate(device, len) => 0)
    }

    unsafe fn free(&self, device: u32, address: Address, len: usize) {
        tell!(self.free(device, address, len));
    }

    unsafe fn copy(&self, device: u32, stream: RawStream, transfer: Transfer) -> Result<()> {
        call!(self.copy(device, stream, &transfer.into()))
    }

    fn set_device(&self, device: u32) -> Result<()> {
        if self.table.set_device.is_some() { call!(self.set_device(device)) } else { Ok(()) }
    }

    fn current_device(&self) -> Option<u32> {
        tell!(self.current_device())?.try_into().ok()
    }

    fn device_of(&self, address: Address) -> Option<u32> {
        tell!(self.device_of(address))?.try_into().ok()
    }

    unsafe fn copy_rows(
        &self,
        device: u32,
        stream: RawStream,
        transfer: Transfer,
        rows: Rows,
    ) -> Result<()> {
        call!(self.copy_rows(device, stream, &transfer.into(), &rows.into()))
    }

    unsafe fn copy_peer(
        &self,
        device: u32,
        stream: RawStream,
        source: u32,
        transfer: Transfer,
    ) -> Result<()> {
        call!(self.copy_peer(device, stream, source, &transfer.into()))
    }

    fn create_stream(&self, device: u32) -> Result<RawStream> {
        call!(self.create_stream(device) => 0)
    }

    unsafe fn destroy_stream(&self, device: u32, stream: RawStream) {
        tell!(self.destroy_stream(device, stream));
    }

    unsafe fn query_stream(&self, device: u32, stream: RawStream) -> Result<bool> {
        call!(self.query_stream(device, stream) => false)
    }

    unsafe fn synchronize_stream(&self, device: u32, stream: RawStream) -> Result<()> {
        call!(self.synchronize_stream(device, stream))
    }

    fn synchronize(&self, device: u32) -> Result<()> {
        call!(self.synchronize(device))
    }

    unsafe fn launch_callback(
        &self,
        device: u32,
        stream: RawStream,
        callback: Callback,
    ) -> Result<()> {
        unsafe extern "C" fn run(data: *mut c_void, failure: *const c_char) {
            // SAFETY: `data` is the box from below, and comes back once.
            let (callback, failure) =
                unsafe { (Box::from_raw(data.cast::<Callback>()), text(failure)) };
            callback(failure.map_or(Ok(()), |reason| Err(Error::Device(reason))));
        }
        let data = Box::into_raw(Box::new(callback));
        // SAFETY: a plug-in that refused the callback does not call it.
        let reclaim = |_: &Error| drop(unsafe { Box::from_raw(data) });
        call!(self.launch_callback(device, stream, run, data.cast())).inspect_err(reclaim)
    }

    fn create_event(&self, device: u32, timing: bool) -> Result<RawEvent> {
        call!(self.create_event(device, timing) => 0)
    }

    unsafe fn destroy_event(&self, device: u32, event: RawEvent) {
        tell!(self.destroy_event(device, event));
    }

    unsafe fn record_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.record_event(device, stream, event))
    }

    unsafe fn wait_event(&self, device: u32, stream: RawStream, event: RawEvent) -> Result<()> {
        call!(self.wait_event(device, stream, event))
    }

    unsafe fn query_event(&self, device: u32, event: RawEvent) -> Result<bool> {
        call!(self.query_event(device, event) => false)
    }

    unsafe fn synchronize_event(&self, device: u32, event: RawEvent) -> Result<()> {
        call!(self.synchronize_event(device, event))
    }

    unsafe fn elapsed_time(&self, device: u32, start: RawEvent, end: RawEvent) -> Result<f64> {
        call!(self.elapsed_time(device, start, end) => 0.0)
    }

    fn create_segment(&self, device: u32, len: usize) -> Result<OwnedFd> {
        match call!(self.create_segment(device, len) => -1)? {
            ..0 => Err(Error::Device(format!("{}: create_segment gave no descriptor", self.name))),
            // SAFETY: the header makes the descriptor ours.
            descriptor => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
        }
    }

    fn map_segment(&self, device: u32, segment: BorrowedFd<'_>, len: usize) -> Result<Address> {
        call!(self.map_segment(device, segment.as_raw_fd(), len) => 0)
    }

    unsafe fn unmap_segment(&self, device: u32, address: Address, len: usize) {
        tell!(self.unmap_segment(device, address, len));
    }

    unsafe fn lend(&self, device: u32, address: Address, len: usize) -> Result<Loan> {
        let TfLoan { handle, offset } =
            call!(self.lend(device, address, len) => TfLoan { handle: [0; _], offset: 0 })?;
        Ok(Loan { handle, offset })
    }

    fn borrow(&self, device: u32, handle: &LoanHandle) -> Result<Address> {
        call!(self.borrow(device, handle.as_ptr()) => 0)
    }

    unsafe fn give_back(&self, device: u32, address: Address) {
        tell!(self.give_back(device, address));
    }

    unsafe fn pin(&self, device: u32, address: Address, len: usize) -> Result<()> {
        call!(self.pin(device, address, len))
    }

    unsafe fn unpin(&self, device: u32, address: Address, len: usize) {
        tell!(self.unpin(device, address, len));
    }
}
