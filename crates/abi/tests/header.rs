//! The header is what the Rust definitions say, and the table only ever grows.

use std::mem::offset_of;
use std::path::Path;
use std::{env, fs};

use tensorferry_abi::{TfLoan, TfPlugin, TfProperties};

#[test]
fn the_header_has_not_drifted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    let header = root.join("../../include/tensorferry.h");
    if env::var_os("WRITE_HEADER").is_some() {
        fs::write(&header, &generated).unwrap();
    }
    assert!(fs::read(header).unwrap() == generated, "run `make header`");
}

#[test]
fn the_fields_of_version_one_keep_their_places() {
    macro_rules! offsets {
        ($type:ty: $($field:ident)*) => { [$(offset_of!($type, $field)),*] };
    }
    let head =
        offsets!(TfPlugin: size abi_major abi_minor name torch_name dlpack_device_type state);
    assert_eq!(head, [0, 8, 12, 16, 24, 32, 40]);
    let functions = offsets!(TfPlugin: device_count properties allocate free copy set_device
        current_device device_of copy_rows copy_peer create_stream destroy_stream query_stream
        synchronize_stream synchronize launch_callback create_event destroy_event record_event
        wait_event query_event synchronize_event elapsed_time create_segment map_segment
        unmap_segment lend borrow give_back pin unpin);
    assert_eq!(functions, std::array::from_fn(|index| 48 + 8 * index));
    let properties = offsets!(TfProperties: size name uuid total_memory major minor
        multi_processor_count is_software segment_granularity);
    assert_eq!(properties, [0, 8, 264, 280, 288, 292, 296, 300, 304]);
    assert_eq!(offsets!(TfLoan: handle offset), [0, 128]);
}
