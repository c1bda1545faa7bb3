//! The numeric terms: which bits of which field each one names, and its symbolic values.

use recorder_common::field::Field;
use recorder_common::waits::State;

#[derive(Debug)]
pub struct Term {
    /// The usual name comes first.
    pub names: &'static [&'static str],
    pub field: Field,
    /// The bits of the field that hold the value, lowest first. They need not be adjacent.
    pub mask: u64,
    /// Named values that can be written in place of a number.
    pub symbols: &'static [(&'static str, u64)],
}

const fn whole(names: &'static [&'static str], field: Field) -> Term {
    Term { names, field, mask: u64::MAX, symbols: &[] }
}

const fn bits(shift: u32, width: u32) -> u64 {
    ((1 << width) - 1) << shift
}

const fn weight(names: &'static [&'static str], mask: u64) -> Term {
    Term { names, field: Field::WeightParts, mask, symbols: &[] }
}

const fn memory(
    names: &'static [&'static str],
    mask: u64,
    symbols: &'static [(&str, u64)],
) -> Term {
    Term { names, field: Field::DataSource, mask, symbols }
}

const STATES: [(&str, u64); 4] =
    [state(State::Running), state(State::Sleeping), state(State::Io), state(State::Preempted)];

const fn state(state: State) -> (&'static str, u64) {
    (state.name(), state as u64)
}

#[rustfmt::skip]
pub const TERMS: &[Term] = &[
    whole(&["ip"], Field::Ip),
    Term { symbols: &[("kernel", 1), ("user", 2)], ..whole(&["mode"], Field::Mode) },
    whole(&["pid"], Field::Pid),
    whole(&["tid"], Field::Tid),
    whole(&["id"], Field::Id),
    whole(&["cpu"], Field::Cpu),
    whole(&["time"], Field::Time),
    whole(&["period"], Field::Period),
    whole(&["wait"], Field::Wait),
    Term { symbols: &STATES, ..whole(&["state"], Field::State) },
    whole(&["size"], Field::Size),
    whole(&["addr"], Field::Addr),
    whole(&["phys_addr"], Field::PhysAddr),
    whole(&["txn"], Field::Transaction),
    whole(&["code_pgsz"], Field::CodePageSize),
    whole(&["data_pgsz"], Field::DataPageSize),
    whole(&["cgroup"], Field::Cgroup),
    whole(&["uid"], Field::Uid),
    whole(&["gid"], Field::Gid),
    whole(&["weight"], Field::Weight),
    weight(&["weight1"], bits(0, 32)),
    weight(&["weight2", "ins_lat"], bits(32, 16)),
    weight(&["weight3", "p_stage_cyc", "retire_lat"], bits(48, 16)),
    memory(&["mem_op"], bits(0, 5), &[
        ("na", 1), ("load", 2), ("store", 4), ("pfetch", 8), ("exec", 16),
    ]),
    memory(&["mem_lvl", "mem_lvlnum"], bits(33, 4), &[
        ("l1", 1), ("l2", 2), ("l3", 3), ("l4", 4), ("cxl", 9), ("io", 10), ("any_cache", 11),
        ("lfb", 12), ("ram", 13), ("pmem", 14), ("na", 15),
    ]),
    memory(&["mem_snoop"], bits(19, 5) | bits(38, 2), &[
        ("na", 1), ("none", 2), ("hit", 4), ("miss", 8), ("hitm", 16), ("fwd", 32), ("peer", 64),
    ]),
    memory(&["mem_remote"], bits(37, 1), &[("remote", 1)]),
    memory(&["mem_lock"], bits(24, 2), &[("na", 1), ("locked", 2)]),
    memory(&["mem_dtlb"], bits(26, 7), &[
        ("na", 1), ("any_hit", 2), ("any_miss", 4), ("l1_hit", 10), ("l1_miss", 12), ("l2_hit", 18),
        ("l2_miss", 20), ("walk", 32), ("os", 64), ("fault", 64),
    ]),
    memory(&["mem_blk"], bits(40, 3), &[("na", 1), ("by_data", 2), ("by_addr", 4)]),
    memory(&["mem_hops"], bits(43, 3), &[("hops0", 1), ("hops1", 2), ("hops2", 3), ("hops3", 4)]),
];

impl Term {
    pub fn named(name: &str) -> Option<&'static Self> {
        TERMS.iter().find(|term| term.names.iter().any(|known| known.eq_ignore_ascii_case(name)))
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        self.symbols.iter().find(|(known, _)| known.eq_ignore_ascii_case(name)).map(|known| known.1)
    }
}
