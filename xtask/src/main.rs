//! Development commands: `cargo xtask --help`.

mod bench;
mod build_ebpf;
mod build_sampler;
mod conda;
mod debian;
mod dist;
mod packages;
mod peers;
mod pythons;
mod run;
mod shell;
mod statics;
mod suite;
mod tally;
mod test;
mod unset_registers;
mod versions;
mod viewers;
mod vm;

use clap::Parser;

/// Development commands for recorder
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Verb {
    /// Build and run recorder; without arguments, profile a bundled workload through a filter
    Run(run::Args),
    /// Set up what the tests need, and run all of them
    Test(test::Args),
    /// Run end-to-end tests on Debian's kernels, under QEMU
    Vm(vm::Args),
    /// Compare recorder with perf, and fail if a performance target is missed
    Bench(bench::Args),
    /// Build static binaries, tarballs and .debs for x86-64 and aarch64, with man pages and
    /// completions
    Dist,
    /// Rebuild the committed eBPF objects
    BuildEbpf(build_ebpf::Args),
    /// Rebuild the committed libraries that sample allocations
    BuildSampler(build_ebpf::Args),
}

fn main() -> anyhow::Result<()> {
    match Verb::parse() {
        Verb::Run(args) => run::run(&args),
        Verb::Test(args) => test::run(&args),
        Verb::Vm(args) => vm::run(&args),
        Verb::Bench(args) => bench::run(&args),
        Verb::Dist => dist::run(),
        Verb::BuildEbpf(args) => build_ebpf::run(&args),
        Verb::BuildSampler(args) => build_sampler::run(&args),
    }
}
