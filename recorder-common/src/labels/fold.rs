//! Folds a text, so that like texts become equal: to its shape, or to one line.
//!
//! It is a state machine, which the eBPF program runs from a [`Table`]. No byte makes the text longer,
//! so it is folded in place.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum State {
    /// The first state for a shape, and the one after white space.
    Shape = 1,
    Punctuation,
    Word,
    Number,
    /// After a `-` that may be a number's sign.
    Sign,
    /// After a comparison or a colon, where double quotes hold a value and not one of SQL's names.
    Operator,
    OperatorAndSpace,
    SingleQuoted,
    /// After a single quote that ends its string, unless another follows.
    SingleQuote,
    DoubleQuoted,
    Escape,
    QuotedName,
    /// After a backslash in single quotes, and after a quote that follows one. Dialects of SQL differ
    /// on whether that ends the string, so it does unless a word goes on.
    Backslash,
    BackslashQuote,
    /// After a word that is only `E`, which makes backslashes escape in a string after it.
    Prefix,
    Escaping,
    EscapingBackslash,
    EscapingQuote,
    /// After the `$` that may open `$$text$$` or `$tag$text$tag$`, in the tag, and so on.
    Dollar,
    Tag,
    DollarQuoted,
    ClosingTag,
    /// After a `/` that may open a comment. One that follows a word is taken for a path's.
    Slash,
    Comment,
    CommentStar,
    /// After `--`, which opens a comment if a space follows.
    Dashes,
    LineComment,
    /// The first state for a line, and the one after white space.
    Line,
    InLine,
}

/// What becomes of a byte.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Action {
    Put(u8),
    Skip,
    ReplaceLast(u8),
}

const _: () = {
    let mut index = 0;
    while index < State::ALL.len() {
        assert!(State::ALL[index] as usize == index + 1, "State::ALL is in the order of numbers");
        index += 1;
    }
};

impl State {
    const ALL: [Self; 29] = {
        use State::*;
        [
            Shape,
            Punctuation,
            Word,
            Number,
            Sign,
            Operator,
            OperatorAndSpace,
            SingleQuoted,
            SingleQuote,
            DoubleQuoted,
            Escape,
            QuotedName,
            Backslash,
            BackslashQuote,
            Prefix,
            Escaping,
            EscapingBackslash,
            EscapingQuote,
            Dollar,
            Tag,
            DollarQuoted,
            ClosingTag,
            Slash,
            Comment,
            CommentStar,
            Dashes,
            LineComment,
            Line,
            InLine,
        ]
    };

    pub fn numbered(number: u16) -> Option<Self> {
        Self::ALL.get(usize::from(number).checked_sub(1)?).copied()
    }

    /// The next state, if the byte belongs to a string or a comment that has been opened.
    fn step_in_masked(self, byte: u8, is_of_word: bool) -> Option<Self> {
        use State::*;
        Some(match (self, byte) {
            (SingleQuoted, b'\'') => SingleQuote,
            (SingleQuoted, b'\\') => Backslash,
            (Backslash, b'\'') => BackslashQuote,
            (SingleQuoted | Backslash, _) | (SingleQuote, b'\'') => SingleQuoted,
            (BackslashQuote, _) if is_of_word => SingleQuoted,
            (BackslashQuote, b'\'') => SingleQuote,
            (Escaping, b'\'') => EscapingQuote,
            (Escaping, b'\\') => EscapingBackslash,
            (Escaping | EscapingBackslash, _) | (EscapingQuote, b'\'') => Escaping,
            (DoubleQuoted, b'"') | (ClosingTag, b'$') | (CommentStar, b'/') => Punctuation,
            (DoubleQuoted, b'\\') => Escape,
            (DoubleQuoted | Escape, _) => DoubleQuoted,
            (DollarQuoted, b'$') | (ClosingTag, b'a'..=b'z' | b'A'..=b'Z' | b'_') => ClosingTag,
            (DollarQuoted | ClosingTag, _) => DollarQuoted,
            (Comment | CommentStar, b'*') => CommentStar,
            (Comment | CommentStar, _) => Comment,
            (LineComment, _) if byte != b'\n' => LineComment,
            _ => return None,
        })
    }

    fn step(self, byte: u8) -> (Self, Action) {
        use Action::*;
        use State::*;
        let is_space = byte == 0 || byte.is_ascii_whitespace();
        let is_of_word = byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'$' | 0x80..);
        if let Some(next) = self.step_in_masked(byte, is_of_word) {
            return (next, Skip);
        }
        match (self, byte) {
            (Line | Shape | OperatorAndSpace, _) if is_space => (self, Skip),
            (InLine, _) if is_space => (Line, Put(b' ')),
            (Line | InLine, _) => (InLine, Put(byte)),
            (QuotedName, b'"') => (Word, Put(byte)),
            (QuotedName, _) => (QuotedName, Put(byte)),
            (Number, _) if is_of_word || byte == b'.' => (Number, Skip),
            (Prefix, b'\'') => (Escaping, ReplaceLast(b'?')),
            (Dollar, b'$') => (DollarQuoted, ReplaceLast(b'?')),
            (Tag, b'$') => (DollarQuoted, Put(b'?')),
            (Dollar | Tag, b'a'..=b'z' | b'A'..=b'Z' | b'_') => (Tag, Put(byte)),
            (Word | Prefix | Dollar | Tag, _) if is_of_word => (Word, Put(byte)),
            (Word | Number | Prefix | Tag, b'-' | b'/') => (Punctuation, Put(byte)),
            (Slash, b'*') => (Comment, ReplaceLast(b'?')),
            (Dashes, b' ') => (LineComment, Put(b'?')),
            (Sign, b'-') => (Dashes, Put(byte)),
            (_, b'/') => (Slash, Put(byte)),
            (_, b'$') => (Dollar, Put(byte)),
            (_, b'E' | b'e') => (Prefix, Put(byte)),
            (Sign, b'0'..=b'9') => (Number, ReplaceLast(b'?')),
            (_, b'0'..=b'9') => (Number, Put(b'?')),
            (_, b'\'') => (SingleQuoted, Put(b'?')),
            (Operator | OperatorAndSpace, b'"') => (DoubleQuoted, Put(b'?')),
            (_, b'"') => (QuotedName, Put(byte)),
            (_, b'=' | b'<' | b'>' | b':') => (Operator, Put(byte)),
            (_, b'-') => (Sign, Put(byte)),
            (Operator, _) if is_space => (OperatorAndSpace, Put(b' ')),
            _ if is_space => (Shape, Put(b' ')),
            _ if is_of_word => (Word, Put(byte)),
            _ => (Punctuation, Put(byte)),
        }
    }

    pub fn transition(self, byte: u8) -> Transition {
        let (next, action) = self.step(byte);
        let (output, advance, back) = match action {
            Action::Put(output) => (output, 1, 0),
            Action::Skip => (0, 0, 0),
            Action::ReplaceLast(output) => (output, 0, 1),
        };
        Transition(u16::from(output) | (next as u16) << 8 | advance << 13 | back << 14)
    }

    /// Folds `text` in place, and returns its new length.
    pub fn fold(mut self, text: &mut [u8]) -> usize {
        let mut len = 0;
        for index in 0..text.len() {
            let transition = self.transition(text[index]);
            text[len - transition.back()] = transition.output();
            len += transition.advance();
            self = Self::ALL[transition.next_state() - 1];
        }
        len - usize::from(text[..len].ends_with(b" "))
    }
}

/// A step of the machine, in a form that takes no jump: [`Self::output`] is written [`Self::back`]
/// bytes before the end of the folded text, which then grows by [`Self::advance`].
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Transition(pub u16);

impl Transition {
    #[inline(always)]
    pub fn output(self) -> u8 {
        self.0 as u8
    }

    #[inline(always)]
    pub fn next_state(self) -> usize {
        usize::from(self.0 >> 8) % STATES
    }

    #[inline(always)]
    pub fn advance(self) -> usize {
        usize::from(self.0 >> 13 & 1)
    }

    #[inline(always)]
    pub fn back(self) -> usize {
        usize::from(self.0 >> 14 & 1)
    }
}

pub const STATES: usize = 32;

/// Indexed by the state's number and the byte.
pub type Table = [[Transition; 256]; STATES];

#[cfg(test)]
mod tests {
    extern crate std;

    use std::string::String;

    use super::*;

    fn folded(state: State, text: &str) -> String {
        let mut bytes = text.as_bytes().to_vec();
        let len = state.fold(&mut bytes);
        String::from_utf8(bytes[..len].into()).unwrap()
    }

    #[test]
    fn a_shape_has_no_numbers_or_strings() {
        for (text, shape) in [
            ("SELECT a1 FROM t2 WHERE id = 42;", "SELECT a1 FROM t2 WHERE id = ?;"),
            ("SET n = n + -17, x=3.5e10, y = 0xFF", "SET n = n + ?, x=?, y = ?"),
            ("a - 1, a-1, (-1)", "a - ?, a-?, (?)"),
            ("VALUES ('it''s 1', '', '\\')", "VALUES (?, ?, ?)"),
            (
                "WHERE \"t 1\".\"id\" = $1 AND s = \"a \\\" b\"",
                "WHERE \"t 1\".\"id\" = $1 AND s = ?",
            ),
            ("{\"user\": \"bob\", \"age\":7}", "{\"user\": ?, \"age\":?}"),
            ("  GET\n\t/users/123/größe2  ", "GET /users/?/größe2"),
            ("count(*) /* don't **/, 'a' -- don't\n, 'b'", "count(*) ?, ? --? , ?"),
            ("E'dogs\\' food''s', 'O\\'Brien', 'a\\'', 'b', e, else", "?, ?, ?, ?, e, else"),
            ("$$it's $1$$, $body$ 'a $body$, $2, a$b", "?, $body?, $2, a$b"),
            ("ls --all /api/*/x", "ls --all /api/*/x"),
            ("name = 'never closed", "name = ?"),
            ("", ""),
        ] {
            assert_eq!(folded(State::Shape, text), shape);
        }
    }

    #[test]
    fn a_line_has_single_spaces() {
        assert_eq!(folded(State::Line, "cc\0-O2\0'a\n 1'\0\0\0"), "cc -O2 'a 1'");
    }
}
