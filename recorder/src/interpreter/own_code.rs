//! Tells a runtime's own machine code from that of the program that it runs. This only decides what
//! pictures leave out, so it can go by names, which a recording has on any machine.

/// How the runtimes' binaries are called, without `lib` and a version.
const BINARIES: [&str; 7] = ["python", "ruby", "php", "opcache", "jvm", "node", "nodejs"];

/// How the functions begin through which a runtime makes calls, for one that is linked into another
/// program.
const PREFIXES: [&str; 11] = [
    "_Py",
    "PyEval_",
    "PyObject_",
    "vm_exec",
    "rb_vm_",
    "rb_funcall",
    "rb_yield",
    "zend_",
    "ZEND_",
    "execute_ex",
    "Builtins_",
];

/// `symbol` is a raw name, or empty if the code has none.
pub fn is_own_code(binary: &[u8], symbol: &[u8]) -> bool {
    let binary = binary.strip_prefix(b"lib").unwrap_or(binary);
    let stem = binary.split(|byte| byte.is_ascii_digit() || b".-".contains(byte)).next();
    BINARIES.iter().any(|name| stem == Some(name.as_bytes()))
        || PREFIXES.iter().any(|prefix| symbol.starts_with(prefix.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extensions_and_embedding_programs_are_not_the_runtime() {
        let is_own = |binary: &str, symbol: &str| is_own_code(binary.as_bytes(), symbol.as_bytes());
        for binary in ["python3.11", "libpython3.13t.so.1.0", "php-fpm8.2", "libruby-3.1.so.3.1"] {
            assert!(is_own(binary, ""), "{binary}");
        }
        assert!(is_own("uwsgi", "_PyEval_EvalFrameDefault") && !is_own("uwsgi", "python_call"));
        assert!(!is_own("ruby_parser.so", "") && !is_own("zlib.cpython-311.so", "PyInit_zlib"));
    }
}
