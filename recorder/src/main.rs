//! The `recorder` command.

fn main() -> std::process::ExitCode {
    recorder::main()
}
