//! Lists of CPUs, as sysfs and `-C` write them: `0-3,8,10-11`.

use std::fmt;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::str::FromStr;

use anyhow::{Context, Result, anyhow};

/// Above the kernel's largest `NR_CPUS`.
const MAX_CPUS: u32 = 1 << 14;

/// CPU numbers, sorted and without repeats.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CpuList(Vec<u32>);

impl CpuList {
    pub fn online() -> Result<Self> {
        Self::read(Path::new("/sys/devices/system/cpu/online"))
    }

    pub fn possible() -> Result<Self> {
        Self::read(Path::new("/sys/devices/system/cpu/possible"))
    }

    pub fn read(path: &Path) -> Result<Self> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}; mount sysfs on /sys", path.display()))?;
        if text.trim().is_empty() {
            Ok(Self::default())
        } else {
            text.parse().map_err(|e| anyhow!("{e}"))
        }
    }

    pub fn contains(&self, cpu: u32) -> bool {
        self.0.binary_search(&cpu).is_ok()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(self.iter().filter(|&cpu| other.contains(cpu)).collect())
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().copied()
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The size of an array that is indexed by CPU number.
    pub fn index_bound(&self) -> u32 {
        self.0.last().map_or(0, |last| last + 1)
    }
}

/// Identifies the online CPUs. Two snapshots differ if a CPU went offline or came online between
/// them, even if it is back as it was: the kernel recreates its `topology` directory, with a new
/// inode.
#[derive(PartialEq, Eq)]
pub struct CpuSnapshot(Vec<(u32, Option<u64>)>);

impl CpuSnapshot {
    pub fn present() -> Result<Self> {
        let inode = |cpu| {
            let directory = std::fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology"));
            directory.ok().map(|directory| directory.ino())
        };
        Ok(Self(CpuList::online()?.iter().map(|cpu| (cpu, inode(cpu))).collect()))
    }
}

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut present = Vec::new();
        for part in text.split(',') {
            let number = |text: &str| text.trim().parse::<u32>().ok().filter(|&cpu| cpu < MAX_CPUS);
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match number(first).zip(number(last)) {
                Some((first, last)) if first <= last => {
                    present.resize(present.len().max(last as usize + 1), false);
                    present[first as usize..=last as usize].fill(true);
                }
                _ => {
                    return Err(format!(
                        "`{part}` is not a CPU or a range of CPUs; write a list like 0-3,8"
                    ));
                }
            }
        }
        Ok(Self((0..).zip(present).filter_map(|(cpu, is_in)| is_in.then_some(cpu)).collect()))
    }
}

impl fmt::Display for CpuList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let ranges = self.0.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        f.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}

/// A line of /proc/cpuinfo, for the first CPU.
pub fn property(name: &str) -> Option<String> {
    let lines = BufReader::with_capacity(512, std::fs::File::open("/proc/cpuinfo").ok()?).lines();
    let mut first_cpu = lines.map_while(Result::ok).take_while(|line| !line.is_empty());
    first_cpu.find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim().to_owned()))
}

/// Whether a thread can have a shadow stack on x86-64.
pub fn have_shadow_stacks() -> bool {
    property("flags").is_some_and(|flags| flags.split(' ').any(|flag| flag == "user_shstk"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_may_have_gaps_and_repeats() {
        let list: CpuList = "8, 0-2,1,10-11\n".parse().unwrap();
        assert_eq!(
            (list.to_string().as_str(), list.len(), list.index_bound()),
            ("0-2,8,10-11", 6, 12)
        );
        for bad in ["", "3-1", "a", "0-4000000000", "1,,2"] {
            assert!(bad.parse::<CpuList>().is_err(), "{bad}");
        }
    }
}
