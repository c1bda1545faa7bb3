//! Tells whether a Python process has its own pools, which do not come from `malloc`.

use crate::format::Pid;
use crate::host::procfs;

/// A function that only Python exports.
pub const EXPORT: &str = "PyMem_SetAllocator";

/// Whether the options before the script include `-I` or `-E`.
fn ignores_environment(arguments: &[String]) -> bool {
    let groups = arguments.iter().skip(1).map_while(|it| it.strip_prefix('-'));
    let letters = groups.filter(|it| !it.starts_with('-')).flat_map(str::chars);
    letters.take_while(|&it| !"cmWX".contains(it)).any(|it| "IE".contains(it))
}

/// False if that cannot be told, as of a process that has written its title over its environment.
pub fn has_pools(pid: Pid) -> bool {
    let environment = procfs::environment(pid).unwrap_or_default();
    let has = |start: &[u8]| environment.split(|&byte| byte == 0).any(|it| it.starts_with(start));
    has(b"PATH=") && !has(b"PYTHONMALLOC=malloc")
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
