//! Looks up the distribution's packages in dpkg's file lists.

use std::fs;

use memchr::memmem;

const FILE_LISTS: &str = "/var/lib/dpkg/info";

/// The package that, by Debian's naming, has the debug symbols of an installed file.
pub fn debug_package_for(path: &[u8]) -> Option<String> {
    let in_system = [&b"/usr/"[..], b"/lib", b"/bin/", b"/sbin/", b"/opt/"];
    if !in_system.iter().any(|prefix| path.starts_with(prefix)) {
        return None;
    }
    // The kernel reports a path under /usr, where a list may have the one under /bin or /lib.
    let lines =
        [path, path.strip_prefix(b"/usr").unwrap_or(path)].map(|it| [b"\n", it, b"\n"].concat());
    fs::read_dir(FILE_LISTS).ok()?.flatten().find_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let package = name.strip_suffix(".list")?.split(':').next()?;
        let list = fs::read(entry.path()).ok()?;
        lines.iter().any(|line| memmem::find(&list, line).is_some()).then(|| match package {
            "libc6" | "libc-bin" => "libc6-dbg".into(),
            _ => format!("{package}-dbgsym"),
        })
    })
}
