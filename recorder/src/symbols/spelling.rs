//! The spellings of a function's name that a user may type, from the mangled name to the plainest.

use std::borrow::Cow;

use super::demangle::{demangle, without_signature};
use super::jit::without_v8_tier;

/// What compilers append, after a dot, to the name of a copy or a part of a function.
const CLONE_SUFFIXES: [&str; 9] =
    ["cold", "constprop", "isra", "part", "lto_priv", "localalias", "llvm", "__uniq", "abi0"];
/// The C++ operators that could be mistaken for brackets. Longer ones come first.
const OPERATORS: [&str; 12] =
    ["<=>", "<<=", ">>=", "->*", "<<", ">>", "<=", ">=", "->", "[]", "<", ">"];

/// The words that demangling can add to a name. Any other word of a demangled name is also in the
/// mangled name.
const DEMANGLER_WORDS: &str = "std allocator basic_string char_traits basic_istream basic_ostream \
    basic_iostream operator new delete anonymous namespace lambda unnamed type const volatile \
    restrict unsigned signed char8_t char16_t char32_t wchar_t short int long __int128 float \
    __float128 double bool void auto decltype nullptr_t noexcept vtable typeinfo name construction \
    virtual thunk covariant return guard variable reference temporary wrapper function clone \
    closure shim usize isize u128 i128 unsafe extern sizeof false true for in TLS init VTT abi arg \
    ull ul ll as dyn fn mut str u8 u16 u32 u64 i8 i16 i32 i64 f16 f32 f64 f128 override offset \
    default parm this throw literal transaction non complex imaginary __vector alignof typeid \
    static_cast const_cast dynamic_cast reinterpret_cast decimal32 decimal64 decimal128";

/// Returns a substring that a raw name must contain if `typed`, a name or a glob, matches one of
/// its spellings. It may be empty. Searching for this clue first avoids demangling nearly all
/// names.
pub fn clue(typed: &str) -> &str {
    // A spelling that is one word is never the demangler's own.
    if is_word(typed.as_bytes()) {
        return typed;
    }
    let plain = typed.split('[').next().unwrap_or_default();
    let words = plain.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let reliable = words.filter(|word| {
        word.len() >= 2
            && !word.starts_with(|c: char| c.is_ascii_digit())
            && !DEMANGLER_WORDS.contains(word)
    });
    reliable.max_by_key(|word| word.len()).unwrap_or_default()
}

fn is_word(name: &[u8]) -> bool {
    name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

/// All spellings of a raw name, from the raw name itself to the plainest. They include the name:
///
/// - demangled;
/// - without a version, as in `memcpy@@GLIBC_2.14`;
/// - without a clone's suffix;
/// - without parameters and return type;
/// - without template arguments, generics and ABI tags.
pub fn spellings(raw: &[u8]) -> Vec<Cow<'_, [u8]>> {
    if is_word(raw) && !raw.starts_with(b"_Z") && !raw.starts_with(b"_R") {
        return vec![raw.into()];
    }
    if let Some(names) = script_spellings(raw) {
        return names;
    }
    let version = if raw.ends_with(b"@plt") { None } else { memchr::memchr(b'@', raw) };
    let unversioned = &raw[..version.unwrap_or(raw.len())];
    let original = without_clone_suffix(unversioned);
    let shown = demangle(original);
    // Folded stacks have a colon in place of a semicolon, which separates their frames.
    let as_folded =
        |name: &[u8]| name.iter().map(|&byte| if byte == b';' { b':' } else { byte }).collect();
    let of_clone = if original == unversioned { shown.clone() } else { demangle(unversioned) };
    let mut names = vec![raw.into(), unversioned.into(), original.into(), of_clone];
    names.extend([Cow::Owned(as_folded(&names[3])), shown.clone()]);
    if let Ok(text) = str::from_utf8(&shown) {
        let bare =
            without_signature(original).unwrap_or_else(|| without_java_signature(text).into());
        let plain = without_arguments(&bare);
        let of_type = without_trait(&plain);
        names.extend([bare, plain].into_iter().chain(of_type).map(|name| name.into_bytes().into()));
    }
    names.dedup();
    names
}

/// The name without parameters and return type, if it has either.
pub fn without_types(raw: &[u8]) -> Option<String> {
    let of_java = || {
        let name = str::from_utf8(raw).ok().filter(|_| script_spellings(raw).is_none())?;
        Some(without_java_signature(name)).filter(|bare| *bare != name).map(String::from)
    };
    without_signature(without_clone_suffix(raw)).or_else(of_java)
}

pub fn plainest(raw: &[u8]) -> Cow<'_, [u8]> {
    spellings(raw).pop().unwrap_or(raw.into())
}

/// The spellings of a function of a script, whose name is followed by its location, as in
/// `Cart.total /srv/cart.js:12:3` or `Cart.total (shop/cart.py)`. They drop V8's tier, then the
/// location, then the class. `None` for a name without a location.
fn script_spellings(raw: &[u8]) -> Option<Vec<Cow<'_, [u8]>>> {
    let without_tier = without_v8_tier(raw).unwrap_or(raw);
    let function = before_line_number(without_tier).or_else(|| before_file(without_tier))?;
    let method = function.rsplit(|byte| b".:".contains(byte)).next()?;
    let mut names = vec![raw, without_tier, function, method];
    names.retain(|name| !name.is_empty());
    names.dedup();
    Some(names.into_iter().map(Cow::Borrowed).collect())
}

/// A script's function as views show it, split into its name and the last part of its file's path.
pub fn function_and_file(shown: &[u8]) -> Option<[&[u8]; 2]> {
    let function = before_line_number(shown).or_else(|| before_file(shown))?;
    let file = shown[function.len()..].rsplit(|byte| b"/(".contains(byte)).next()?;
    Some([function, file.split(|byte| b":)".contains(byte)).next()?])
}

fn before_line_number(name: &[u8]) -> Option<&[u8]> {
    let (before, line) = name.split_at(memchr::memrchr(b':', name)?);
    let is_number = line.len() > 1 && line[1..].iter().all(u8::is_ascii_digit);
    if !is_number {
        return None;
    }
    // Both the name and the path may contain spaces.
    let location_starts = [&b" /"[..], b" file:", b" node:"];
    let location =
        location_starts.into_iter().filter_map(|it| memchr::memmem::find(before, it)).min();
    Some(&before[..location.or_else(|| memchr::memrchr(b' ', before))?])
}

fn before_file(name: &[u8]) -> Option<&[u8]> {
    let function = &name[..memchr::memmem::find(name.strip_suffix(b")")?, b" (")?];
    (!function.contains(&b'(')).then_some(function)
}

fn without_clone_suffix(mut name: &[u8]) -> &[u8] {
    loop {
        let digits = name.iter().rev().take_while(|byte| byte.is_ascii_digit()).count();
        let unnumbered =
            if digits > 0 { name[..name.len() - digits].strip_suffix(b".") } else { None };
        let before = |suffix: &str| {
            unnumbered.unwrap_or(name).strip_suffix(suffix.as_bytes())?.strip_suffix(b".")
        };
        // Most suffixes only count with a number, since Go has dots in its names, and a function
        // can be called `part`.
        let is_suffix = |suffix: &&str| {
            unnumbered.is_some() || matches!(*suffix, "cold" | "localalias" | "abi0")
        };
        match CLONE_SUFFIXES.into_iter().filter(is_suffix).find_map(before) {
            Some(rest) if !rest.is_empty() => name = rest,
            _ => return name,
        }
    }
}

/// Removes the types from a JVM's name, such as `int java.lang.String.indexOf(int, int)`.
fn without_java_signature(name: &str) -> &str {
    let Some((front, _)) = name.strip_suffix(')').and_then(|rest| rest.rsplit_once('(')) else {
        return name;
    };
    Some(front.rsplit(' ').next().unwrap_or(front))
        .filter(|method| !method.is_empty())
        .unwrap_or(name)
}

/// Removes the angle and square brackets that follow a name, with their contents.
fn without_arguments(name: &str) -> String {
    let mut plain = String::with_capacity(name.len());
    let mut rest = name;
    let mut depth = 0usize;
    while let Some(next) = rest.chars().next() {
        let before = &name[..name.len() - rest.len()];
        let operator = OPERATORS.iter().find(|operator| {
            rest.starts_with(**operator) && (before.ends_with("operator") || **operator == "->")
        });
        let token = operator.map_or(&rest[..next.len_utf8()], |operator| operator);
        // `<Type as Trait>::method` starts with a bracket that follows no name.
        match (operator, next) {
            (None, '<' | '[') if depth > 0 => depth += 1,
            (None, '<' | '[') if !plain.is_empty() && !plain.ends_with(['<', '&', '.']) => {
                plain.truncate(plain.trim_end_matches([':', ' ']).len());
                depth = 1;
            }
            (None, '>' | ']') if depth > 0 => depth -= 1,
            _ if depth == 0 => plain += token,
            _ => {}
        }
        rest = &rest[token.len()..];
    }
    if depth == 0 { plain } else { name.into() }
}

/// Turns Rust's `<Type>::method` and `<Type as Trait>::method` into `Type::method`.
fn without_trait(plain: &str) -> Option<String> {
    let (owner, method) = plain.strip_prefix('<')?.split_once(">::")?;
    Some(format!("{}::{method}", owner.split(" as ").next()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_plainest_name_is_what_a_programmer_would_type() {
        let cases = [
            ("_ZN2ns4nameB5cxx11Ev", "ns::name"),
            ("_ZN2ns4tmplIiEEvT_", "ns::tmpl"),
            ("_ZNKSt6vectorIiSaIiEE4sizeEv", "std::vector::size"),
            ("_ZN2ns5plainEi.isra.0.cold", "ns::plain"),
            ("_ZN1AlsIiEEvT_", "A::operator<<"),
            ("_ZN1AIiEltERKS0_", "A::operator<"),
            ("_ZN1AIiEixEm", "A::operator[]"),
            ("_ZN1AIiEptEv", "A::operator->"),
            (
                "_ZN5alloc3vec16Vec$LT$T$C$A$GT$4push17h0123456789abcdefE.llvm.123",
                "alloc::vec::Vec::push",
            ),
            ("_RINvNtCs1_4core3mem4swapjE", "core::mem::swap"),
            ("<a::Wrap<T, fn() -> [u8; 4]> as b::Read<U>>::read", "a::Wrap::read"),
            ("main.Map[go.shape.int,go.shape.[]uint8]", "main.Map"),
            ("main.(*Set[go.shape.int]).Add", "main.(*Set).Add"),
            ("runtime.memmove.abi0", "runtime.memmove"),
            ("mime.part", "mime.part"),
            ("java.lang.String[] com.shop.Cart.items(int, java.util.List)", "com.shop.Cart.items"),
            ("void com.shop.Cart.<init>()", "com.shop.Cart.<init>"),
            ("JS:*Cart.total /srv/my shop/cart.js:12:3", "total"),
            ("Cart.total.<locals>.add (shop (old)/cart.py)", "add"),
            ("<module> (<frozen os>)", "<module>"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("memcpy@plt", "memcpy@plt"),
            ("parse.constprop.12", "parse"),
            ("a<b", "a<b"),
            ("", ""),
        ];
        for (raw, plain) in cases {
            assert_eq!(String::from_utf8_lossy(&plainest(raw.as_bytes())), plain);
        }
    }

    #[test]
    fn short_and_common_names_have_a_clue_too() {
        let typed = ["hot", "new", "f", "db::run", "get*", "Vec<u32>::new", "std::*"];
        assert_eq!(typed.map(clue), ["hot", "new", "f", "run", "get", "Vec", ""]);
    }

    #[test]
    fn a_real_symbol_contains_the_clue_of_each_part_of_its_spellings() {
        use object::{Object, ObjectSymbol};
        const CPP: [&str; 5] =
            ["_ZTTSd", "_ZTIPDf", "_ZThn8_N1A1fEv", "_ZTH1x", "_Z1fILm30EEvDv2_x"];
        let bytes = std::fs::read("/proc/self/exe").unwrap();
        let binary = object::File::parse(&*bytes).unwrap();
        let names = binary.symbols().flat_map(|it| it.name()).step_by(29).chain(CPP);
        let mut missing = std::collections::BTreeMap::new();
        for raw in names {
            for spelling in spellings(raw.as_bytes()) {
                let text = String::from_utf8_lossy(&spelling);
                let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                for typed in words.map(|word| format!("*{word}*")).chain([text.to_string()]) {
                    if !raw.contains(clue(&typed)) {
                        missing.insert(clue(&typed).to_owned(), raw);
                    }
                }
            }
        }
        assert!(missing.is_empty(), "{missing:#?}");
    }

    #[test]
    fn the_longer_forms_of_a_name_are_spellings_too() {
        let has =
            |raw: &str, name: &str| spellings(raw.as_bytes()).contains(&name.as_bytes().into());
        for name in ["_ZN2ns4tmplIiEEvT_", "void ns::tmpl<int>(int)", "ns::tmpl<int>"] {
            assert!(has("_ZN2ns4tmplIiEEvT_", name), "{name}");
        }
        assert!(has("<a::Wrap<T> as b::Read<U>>::read", "<a::Wrap as b::Read>::read"));
        assert!(has("Lcom/shop/Cart;::add", "Lcom/shop/Cart:::add"));
        assert!(has("parse.cold", "parse.cold") && !has("parse.cold", "cold"));
    }
}
