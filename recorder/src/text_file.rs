//! Reads text files in the encodings that editors save them in.

use std::io::Read;

use anyhow::{Result, ensure};

/// Reads UTF-8, or UTF-16 if the file starts with its byte order mark.
pub fn read(file: impl Read, max_bytes: usize) -> Result<String> {
    let mut bytes = Vec::new();
    file.take(max_bytes as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= max_bytes, "it is over {} KiB long; shorten it", max_bytes >> 10);
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!is_malformed && !text.contains('\0'), "it is not UTF-8; save it as that");
    Ok(text.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_order_mark_chooses_the_encoding_and_is_removed() {
        let units = || "\u{feff}größe".encode_utf16();
        let little = Vec::from_iter(units().flat_map(u16::to_le_bytes));
        let big = Vec::from_iter(units().flat_map(u16::to_be_bytes));
        for bytes in ["größe".as_bytes(), "\u{feff}größe".as_bytes(), &little, &big] {
            assert_eq!(read(bytes, 1024).unwrap(), "größe");
        }
        for bytes in [&b"gr\xf6\xdfe"[..], b"#\0a\0"] {
            assert!(read(bytes, 1024).unwrap_err().to_string().contains("not UTF-8"));
        }
    }
}
