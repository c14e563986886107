//! Values as they cross the C interface.

use std::ffi::c_char;

use tensorferry_abi::{TF_DOWNLOAD, TF_UPLOAD, TF_WITHIN, TfProperties, TfRows, TfTransfer};

use crate::{Direction, Properties, Rows, Transfer};

/// Writes as much of `text` as fits, and a zero byte.
pub fn write_text(field: &mut [c_char], text: &str) {
    let text = &text[..text.floor_char_boundary(field.len() - 1)];
    field.iter_mut().zip(text.bytes().chain([0])).for_each(|(place, byte)| *place = byte as c_char);
}

/// Reads up to the first zero byte, or the field's end.
pub fn read_text(field: &[c_char]) -> String {
    let bytes: Vec<_> = field.iter().map(|&it| it as u8).take_while(|&it| it != 0).collect();
    String::from_utf8_lossy(&bytes).into_owned()
}

impl From<Transfer> for TfTransfer {
    fn from(Transfer { to, from, len, direction }: Transfer) -> Self {
        let direction = match direction {
            Direction::Upload => TF_UPLOAD,
            Direction::Download => TF_DOWNLOAD,
            Direction::Within => TF_WITHIN,
        };
        Self { to, from, len, direction }
    }
}

impl From<TfTransfer> for Transfer {
    fn from(TfTransfer { to, from, len, direction }: TfTransfer) -> Self {
        let direction = match direction {
            TF_UPLOAD => Direction::Upload,
            TF_DOWNLOAD => Direction::Download,
            _ => Direction::Within,
        };
        Self { to, from, len, direction }
    }
}

impl From<Rows> for TfRows {
    fn from(Rows { count, to_pitch, from_pitch }: Rows) -> Self {
        Self { count, to_pitch, from_pitch }
    }
}

impl From<TfRows> for Rows {
    fn from(TfRows { count, to_pitch, from_pitch }: TfRows) -> Self {
        Self { count, to_pitch, from_pitch }
    }
}

pub fn read_properties(wire: &TfProperties) -> Properties {
    Properties {
        name: read_text(&wire.name),
        uuid: wire.uuid,
        total_memory: wire.total_memory,
        compute_capability: (wire.major, wire.minor),
        multi_processor_count: wire.multi_processor_count,
        segment_granularity: wire.segment_granularity,
        is_software: wire.is_software != 0,
    }
}

/// Every field here lies within the size of version 1.0, so every caller has room for it.
pub fn write_properties(wire: &mut TfProperties, properties: &Properties) {
    write_text(&mut wire.name, &properties.name);
    wire.uuid = properties.uuid;
    wire.total_memory = properties.total_memory;
    (wire.major, wire.minor) = properties.compute_capability;
    wire.multi_processor_count = properties.multi_processor_count;
    wire.segment_granularity = properties.segment_granularity;
    wire.is_software = properties.is_software.into();
}
