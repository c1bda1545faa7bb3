//! The runtimes that keep objects in memory that does not come from `malloc`, and so is not seen.

use crate::format::Pid;
use crate::format::heap::HeapFigure;
use crate::host::procfs;

pub struct OwnHeap {
    /// A function that only this runtime exports.
    pub export: &'static str,
    pub figure: HeapFigure,
    /// Whether a process of the runtime uses that heap. `None` if all do.
    pub is_used_by: Option<fn(Pid) -> bool>,
}

pub static ALL: [OwnHeap; 5] = [
    OwnHeap {
        export: "PyMem_SetAllocator",
        figure: HeapFigure::PythonPools,
        is_used_by: Some(python_has_pools),
    },
    OwnHeap {
        export: "zend_mm_get_heap",
        figure: HeapFigure::PhpPools,
        is_used_by: Some(php_has_pools),
    },
    OwnHeap { export: "ruby_init", figure: HeapFigure::Ruby, is_used_by: None },
    OwnHeap { export: "node_module_register", figure: HeapFigure::Node, is_used_by: None },
    OwnHeap { export: "JVM_GC", figure: HeapFigure::Java, is_used_by: None },
];

fn has_variable(environment: &[u8], start: &[u8]) -> bool {
    environment.split(|&byte| byte == 0).any(|it| it.starts_with(start))
}

/// True if that cannot be told, since nothing turns them off by default.
fn php_has_pools(pid: Pid) -> bool {
    !procfs::environment(pid).is_some_and(|it| has_variable(&it, b"USE_ZEND_ALLOC=0"))
}

/// Whether the options before the script include `-I` or `-E`.
fn ignores_environment(arguments: &[String]) -> bool {
    let groups = arguments.iter().skip(1).map_while(|it| it.strip_prefix('-'));
    let letters = groups.filter(|it| !it.starts_with('-')).flat_map(str::chars);
    letters.take_while(|&it| !"cmWX".contains(it)).any(|it| "IE".contains(it))
}

/// False if that cannot be told, as of a process that has written its title over its environment.
fn python_has_pools(pid: Pid) -> bool {
    let environment = procfs::environment(pid).unwrap_or_default();
    has_variable(&environment, b"PATH=") && !has_variable(&environment, b"PYTHONMALLOC=malloc")
        || procfs::arguments(pid).is_some_and(|it| ignores_environment(&it))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_pythons_own_options_count() {
        let of =
            |line: &str| ignores_environment(&Vec::from_iter(line.split(' ').map(String::from)));
        assert_eq!(["python -u -sE a.py", "python -I"].map(of), [true; 2]);
        assert_eq!(["python a.py -I", "python -mIDE", "python -c -E"].map(of), [false; 3]);
    }
}
