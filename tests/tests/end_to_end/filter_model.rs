//! An independent model of the filter language: random expressions, their text and their meaning.

use fastrand::Rng;
use recorder_tests::perf_data::Sample;

pub struct Term {
    pub name: &'static str,
    pub read: fn(&Sample) -> u64,
    pub symbols: &'static [(&'static str, u64)],
    /// Whether the term needs the prepared sample, which Linux has from 6.3 on.
    pub prepared: bool,
}

const fn direct(name: &'static str, read: fn(&Sample) -> u64) -> Term {
    Term { name, read, symbols: &[], prepared: false }
}

const fn prepared(name: &'static str, read: fn(&Sample) -> u64) -> Term {
    Term { name, read, symbols: &[], prepared: true }
}

const fn symbolic(
    name: &'static str,
    read: fn(&Sample) -> u64,
    symbols: &'static [(&'static str, u64)],
) -> Term {
    Term { name, read, symbols, prepared: true }
}

fn bits(word: u64, shift: u32, width: u32) -> u64 {
    word >> shift & ((1 << width) - 1)
}

#[rustfmt::skip]
const LEVELS: &[(&str, u64)] = &[
    ("l1", 1), ("l2", 2), ("l3", 3), ("l4", 4), ("cxl", 9), ("io", 10), ("any_cache", 11),
    ("lfb", 12), ("ram", 13), ("pmem", 14), ("na", 15),
];

/// Every term that a sample records, except `time` and `cgroup`.
#[rustfmt::skip]
pub const TERMS: &[Term] = &[
    direct("ip", |s| s.ip),
    direct("pid", |s| s.pid),
    direct("tid", |s| s.tid),
    direct("cpu", |s| s.cpu),
    direct("period", |s| s.period),
    direct("addr", |s| s.addr),
    prepared("id", |s| s.id),
    prepared("phys_addr", |s| s.phys_addr),
    prepared("code_pgsz", |s| s.code_page_size),
    prepared("data_pgsz", |s| s.data_page_size),
    prepared("txn", |s| s.transaction),
    prepared("weight", |s| bits(s.weight, 0, 32)),
    prepared("weight1", |s| bits(s.weight, 0, 32)),
    prepared("weight2", |s| bits(s.weight, 32, 16)),
    prepared("ins_lat", |s| bits(s.weight, 32, 16)),
    prepared("weight3", |s| bits(s.weight, 48, 16)),
    prepared("p_stage_cyc", |s| bits(s.weight, 48, 16)),
    prepared("retire_lat", |s| bits(s.weight, 48, 16)),
    symbolic("mem_op", |s| bits(s.data_source, 0, 5),
        &[("na", 1), ("load", 2), ("store", 4), ("pfetch", 8), ("exec", 16)]),
    symbolic("mem_lvl", |s| bits(s.data_source, 33, 4), LEVELS),
    symbolic("mem_lvlnum", |s| bits(s.data_source, 33, 4), LEVELS),
    symbolic("mem_snoop", |s| bits(s.data_source, 19, 5) | bits(s.data_source, 38, 2) << 5,
        &[("none", 2), ("hit", 4), ("miss", 8), ("hitm", 16), ("fwd", 32), ("peer", 64)]),
    symbolic("mem_remote", |s| bits(s.data_source, 37, 1), &[("remote", 1)]),
    symbolic("mem_lock", |s| bits(s.data_source, 24, 2), &[("locked", 2)]),
    symbolic("mem_dtlb", |s| bits(s.data_source, 26, 7),
        &[("l1_hit", 10), ("l1_miss", 12), ("l2_hit", 18), ("l2_miss", 20), ("any_hit", 2),
          ("any_miss", 4), ("walk", 32), ("os", 64), ("fault", 64)]),
    symbolic("mem_blk", |s| bits(s.data_source, 40, 3), &[("by_data", 2), ("by_addr", 4)]),
    symbolic("mem_hops", |s| bits(s.data_source, 43, 3),
        &[("hops0", 1), ("hops1", 2), ("hops2", 3), ("hops3", 4)]),
];

pub const OPERATORS: [&str; 7] = ["==", "!=", "<", "<=", ">", ">=", "&"];

pub struct Expression {
    pub text: String,
    pub holds: Box<dyn Fn(&Sample) -> bool>,
}

pub struct Generator {
    pub rng: Rng,
    pub terms: Vec<&'static Term>,
    /// Samples like those that will be filtered. Constants are drawn near their values, where
    /// mistakes show.
    pub examples: Vec<Sample>,
}

impl Generator {
    pub fn test(&mut self, term: &'static Term, operator: &'static str) -> Expression {
        let symbol = self.rng.choice(term.symbols).filter(|_| self.rng.bool());
        let (constant, spelling) = match symbol {
            Some(&(name, value)) => (value, name.to_owned()),
            None => {
                let value = self.constant(term, operator);
                (value, if self.rng.bool() { value.to_string() } else { format!("{value:#x}") })
            }
        };
        let is_ordinal = matches!(term.name, "mem_lvl" | "mem_lvlnum" | "mem_hops");
        let name = if self.rng.u8(..4) == 0 { term.name.to_uppercase() } else { term.name.into() };
        let holds = move |sample: &Sample| {
            let value = (term.read)(sample);
            match operator {
                "==" => value == constant,
                "!=" => value != constant,
                "<" => value < constant,
                "<=" => value <= constant,
                ">" => value > constant,
                ">=" => value >= constant,
                _ if symbol.is_some() && is_ordinal => value == constant,
                _ if symbol.is_some() => value & constant == constant,
                _ => value & constant != 0,
            }
        };
        Expression {
            text: format!("{name}{}{spelling}", self.spaced(operator)),
            holds: Box::new(holds),
        }
    }

    fn constant(&mut self, term: &Term, operator: &str) -> u64 {
        let seen = (term.read)(self.rng.choice(&self.examples).unwrap());
        match self.rng.u8(..8) {
            0 => self.rng.choice([0, 1 << 32, 1 << 63, u64::MAX]).unwrap(),
            1 => seen.wrapping_add(1),
            2 => seen.wrapping_sub(1),
            3..6 if operator == "&" => 1 << self.rng.u32(..=seen.max(1).ilog2().min(15)),
            _ => seen,
        }
    }

    fn spaced(&mut self, token: &str) -> String {
        let [before, after] = [(); 2].map(|()| if self.rng.bool() { " " } else { "" });
        format!("{before}{token}{after}")
    }

    /// Commas bind loosest, then `||`, then `&&`.
    pub fn filter(&mut self) -> Expression {
        self.join(",", 2, |this| this.alternatives(2))
    }

    fn alternatives(&mut self, depth: u32) -> Expression {
        self.join("||", 3, |this| this.join("&&", 2, |this| this.operand(depth)))
    }

    fn operand(&mut self, depth: u32) -> Expression {
        if depth == 0 || self.rng.u8(..4) > 0 {
            // Most terms are constant on software events, so those that vary get extra weight.
            let terms = if self.rng.bool() { &self.terms[..6] } else { &self.terms };
            let (term, operator) = (self.rng.choice(terms), self.rng.choice(OPERATORS));
            return self.test(term.unwrap(), operator.unwrap());
        }
        let Expression { text, holds } = self.alternatives(depth - 1);
        if self.rng.bool() {
            Expression { text: format!("({text})"), holds }
        } else {
            Expression { text: format!("!({text})"), holds: Box::new(move |sample| !holds(sample)) }
        }
    }

    fn join(
        &mut self,
        token: &'static str,
        most: usize,
        part: impl Fn(&mut Self) -> Expression,
    ) -> Expression {
        let parts: Vec<_> = (0..self.rng.usize(1..=most)).map(|_| part(self)).collect();
        let texts: Vec<_> = parts.iter().map(|part| part.text.as_str()).collect();
        let text = texts.join(&self.spaced(token));
        let holds = move |sample: &Sample| match token {
            "||" => parts.iter().any(|part| (part.holds)(sample)),
            _ => parts.iter().all(|part| (part.holds)(sample)),
        };
        Expression { text, holds: Box::new(holds) }
    }
}
