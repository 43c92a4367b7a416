fn main() -> std::process::ExitCode {
    shardtune::main()
}
