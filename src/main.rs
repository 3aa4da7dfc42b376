//! The `zoo` command.

fn main() -> std::process::ExitCode {
    zoo::cli::main()
}
