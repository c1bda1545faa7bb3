//! What the frames of each runtime cost at 1 kHz, beside whole native stacks and beside py-spy.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Case;
use super::harness::{Bench, Tool};
use super::serve::KillOnDrop;
use super::table::{Row, Target};
use crate::pythons;

pub const CASES: &[Case] = &[
    Case { name: "python/cpu-beside-py-spy", measure: added },
    Case {
        name: "runtimes/python",
        measure: |bench| beside_native(bench, "/usr/bin/python3 work.py", PYTHON),
    },
    Case { name: "runtimes/ruby", measure: |bench| beside_native(bench, "ruby3.1 work.rb", RUBY) },
    Case { name: "runtimes/php", measure: |bench| beside_native(bench, "php8.2 -n work.php", PHP) },
    Case {
        name: "runtimes/java",
        measure: |bench| beside_native(bench, "java -XX:-Inline Work.java", JAVA),
    },
];

// Each works thirty calls deep, and prints a line whenever it has looked at the clock for half a second.
// The line has the nanoseconds in that time for which it was interrupted, and how often.
const PYTHON: &str = "
from time import monotonic_ns as now
def work(depth):
    if depth: return work(depth - 1)
    while True:
        start = last = now(); lost = count = 0
        while last - start < 500_000_000:
            time = now()
            if 2000 < time - last < 200_000: lost += time - last; count += 1
            last = time
        print(lost, count, flush=True)
work(30)";
const RUBY: &str = "
def work(depth)
  return work(depth - 1) + 1 if depth > 0
  while true
    start = last = Process.clock_gettime(1, :nanosecond); lost = count = 0
    while last - start < 500_000_000
      time = Process.clock_gettime(1, :nanosecond)
      (lost += time - last; count += 1) if time - last > 2000 && time - last < 200_000
      last = time
    end
    puts [lost, count].join(' '); $stdout.flush
  end
end
work(30)";
const PHP: &str = r#"<?php
function work($depth) {
    if ($depth) return work($depth - 1) + 1;
    for (;;) {
        $start = $last = hrtime(true); $lost = $count = 0;
        for (; $last - $start < 500000000; $last = $time) {
            $time = hrtime(true);
            if ($time - $last > 2000 && $time - $last < 200000) { $lost += $time - $last; $count++; }
        }
        echo "$lost $count\n";
    }
}
work(30);"#;
const JAVA: &str = r#"class Work {
    static void watch() {
        long start = System.nanoTime(), last = start, lost = 0, count = 0;
        for (long time; last - start < 500000000; last = time) {
            time = System.nanoTime();
            if (time - last > 2000 && time - last < 200000) { lost += time - last; count++; }
        }
        System.out.println(lost + " " + count);
    }
    static int work(int depth, boolean isWarm) {
        if (depth == 0 && isWarm) watch();
        return depth == 0 ? 0 : work(depth - 1, isWarm) + 1;
    }
    public static void main(String[] arguments) { for (int round = 0; ; round++) work(30, round > 100000); }
}"#;

/// A fixed amount of work, thirty calls deep.
const PROGRAM: &str = "
def work(depth):
    return work(depth - 1) if depth else sum(number % 7 for number in range(100_000))
for _ in range(400):
    work(30)
";
const WORKLOAD: &str = "/usr/bin/python3 work.py";

fn added(bench: &Bench) -> Result<Row> {
    let py_spy = pythons::provision()?.join(pythons::PY_SPY);
    fs::write(bench.scratch().join("work.py"), PROGRAM)?;
    bench.compare("ms", Target::MaxRatio(0.5), |tool| {
        let (program, flags) = match tool {
            Tool::Recorder => (bench.program(tool), "record --runtimes -e cpu-clock -F 1000"),
            Tool::Perf => (&*py_spy, "record --native -r 1000 -f raw -o spied"),
        };
        let line = format!("{flags} -- {WORKLOAD}");
        let with = bench.measure(program, &Vec::from_iter(line.split(' ')), Stdio::null())?;
        let stacks = match tool {
            Tool::Recorder => bench.output(tool, "export --format folded")?,
            Tool::Perf => fs::read_to_string(bench.scratch().join("spied"))?,
        };
        ensure!(stacks.contains(";work (") && stacks.contains("<genexpr>"), "no Python frames");
        Ok(with.cpu_ms - bench.cpu_alone(WORKLOAD)?)
    })
}

/// The CPU time that a second of recording takes: recorder's own, and that of the workload's
/// interruptions. The second column has the same whole stacks without the runtime's frames.
fn beside_native(bench: &Bench, command: &str, source: &str) -> Result<Row> {
    const SECONDS: usize = 6;
    let words = Vec::from_iter(command.split(' '));
    fs::write(bench.scratch().join(words[words.len() - 1]), source)?;
    let log = bench.scratch().join("interruptions");
    let mut workload = Command::new(words[0]);
    let workload =
        workload.args(&words[1..]).current_dir(bench.scratch()).stdout(File::create(&log)?);
    let workload = KillOnDrop(workload.spawn()?);
    let lost_ms = || -> Result<Vec<f64>> {
        let text = fs::read_to_string(&log)?;
        Ok(text
            .lines()
            .filter_map(|line| Some(line.split(' ').next()?.parse::<f64>().ok()? / 1e6))
            .collect())
    };
    std::thread::sleep(Duration::from_secs(6));
    let mut alone = lost_ms()?;
    alone.sort_by(f64::total_cmp);
    let alone = *alone.get(alone.len() / 2).context("the workload has printed nothing")?;
    bench.compare("ms", Target::MaxRatio(1.5), |tool| {
        let stacks =
            if matches!(tool, Tool::Recorder) { "--runtimes" } else { "--call-graph dwarf" };
        let line = format!(
            "record {stacks} -e cpu-clock -F 1000 --duration {SECONDS} -p {}",
            workload.0.id()
        );
        let before = lost_ms()?.len();
        let own =
            bench.run(Tool::Recorder, &Vec::from_iter(line.split(' ')), Stdio::null())?.cpu_ms;
        let lost = &lost_ms()?[before + 1..];
        let has_frames = bench.output(Tool::Recorder, "export --format folded")?.contains("work");
        ensure!(has_frames == matches!(tool, Tool::Recorder), "the frames are not as asked");
        Ok(own / SECONDS as f64 + 2.0 * (lost.iter().sum::<f64>() / lost.len() as f64 - alone))
    })
}
