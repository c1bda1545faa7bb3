//! Formats numbers and padding for the hot path of `script`, without the cost of `std::fmt`.

/// A buffer that output text is appended to.
#[derive(Default)]
pub struct Line(pub Vec<u8>);

impl Line {
    #[inline]
    pub fn text(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    fn fill(&mut self, byte: u8, width: usize, used: usize) -> &mut Self {
        self.0.resize(self.0.len() + width.saturating_sub(used), byte);
        self
    }

    #[inline]
    pub fn right(&mut self, width: usize, text: &str) -> &mut Self {
        self.fill(b' ', width, text.len()).text(text)
    }

    pub fn left(&mut self, width: usize, text: &str) -> &mut Self {
        self.text(text).fill(b' ', width, text.len())
    }

    #[inline]
    pub fn number(&mut self, width: usize, value: impl itoa::Integer) -> &mut Self {
        self.right(width, itoa::Buffer::new().format(value))
    }

    #[inline]
    pub fn zero_padded(&mut self, width: usize, value: u64) -> &mut Self {
        let mut buffer = itoa::Buffer::new();
        let digits = buffer.format(value);
        self.fill(b'0', width, digits.len()).text(digits)
    }

    pub fn hex(&mut self, width: usize, value: u64) -> &mut Self {
        let digits = value.max(1).ilog2() / 4 + 1;
        self.fill(b' ', width, digits as usize);
        self.0.extend(
            (0..digits)
                .rev()
                .map(|digit| b"0123456789abcdef"[(value >> (4 * digit) & 15) as usize]),
        );
        self
    }
}
