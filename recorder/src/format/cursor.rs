//! Bounds-checked reading of fields, and the matching padding for writing.

use bytes::BufMut;

/// Reads fields from the front of a slice. Each method returns `None` when the bytes run out.
#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [u8],
    big_endian: bool,
}

macro_rules! integer_readers {
    ($($name:ident),*) => {$(
        #[inline]
        pub fn $name(&mut self) -> Option<$name> {
            let value = $name::from_le_bytes(self.array()?);
            Some(if self.big_endian { value.swap_bytes() } else { value })
        }
    )*};
}

impl<'a> Cursor<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self::with_order(bytes, false)
    }

    #[inline]
    pub fn with_order(bytes: &'a [u8], big_endian: bool) -> Self {
        Self { rest: bytes, big_endian }
    }

    integer_readers!(u16, u32, i32, u64);

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (head, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*head)
    }

    #[inline]
    pub fn bytes(&mut self, len: u64) -> Option<&'a [u8]> {
        let (head, rest) = self.rest.split_at_checked(usize::try_from(len).ok()?)?;
        self.rest = rest;
        Some(head)
    }

    /// The bytes of `count` 64-bit words.
    #[inline]
    pub fn words(&mut self, count: u64) -> Option<&'a [u8]> {
        self.bytes(count.checked_mul(8)?)
    }

    /// Reads a word if it is `present`, and returns `default` otherwise.
    #[inline]
    pub fn u64_if(&mut self, present: bool, default: u64) -> Option<u64> {
        if present { self.u64() } else { Some(default) }
    }

    /// A string of a feature section: a 32-bit length, then NUL-padded text.
    pub fn string(&mut self) -> Option<String> {
        let len = self.u32()?;
        Some(String::from_utf8_lossy(until_nul(self.bytes(len.into())?)).into_owned())
    }

    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }

    pub fn is_big_endian(&self) -> bool {
        self.big_endian
    }
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// The length of `text` and a terminating NUL, rounded up to a multiple of `align`.
pub fn padded_len(text: &[u8], align: usize) -> usize {
    (text.len() + 1).next_multiple_of(align)
}

pub fn put_padded(out: &mut impl BufMut, text: &[u8], align: usize) {
    out.put_slice(text);
    out.put_bytes(0, padded_len(text, align) - text.len());
}
