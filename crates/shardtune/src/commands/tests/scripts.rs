//! The SCRIPT of `launch`, which chooses the command.

use config::Method::{Dpo, Kto, Sft};
use config::validate::JobConfig;

use super::{job, parse, refusal};

#[test]
fn the_name_of_the_script_chooses_the_command() {
    for (script, method) in [
        ("mysft.py", Sft),
        ("online_sft.py", Sft),
        ("trl/scripts/dpo.py", Dpo),
        ("online/run_dpo.py", Dpo),
        ("dpo_trainer.py", Dpo),
        ("-m trl.scripts.dpo", Dpo),
        ("-m trl.commands.scripts.dpo", Dpo),
        ("train-kto.py", Kto),
        ("--module trl.scripts.kto", Kto),
    ] {
        assert_eq!(job(&format!("launch --cpu {script}"), "").job.options.loss.objective.method(), method);
    }
}

#[test]
fn the_scripts_of_other_methods_are_refused() {
    for script in [
        "online_dpo.py",
        "online_dpo_trainer.py",
        "dpo_online.py",
        "dpo_vlm.py",
        "sdpo.py",
        "dpo/orpo.py",
        "trl.scripts.dpo",
        "-m trl.scripts.grpo",
        "-m dpo.py",
    ] {
        assert!(refusal(&format!("launch --cpu {script}"), "").contains("runs no Python"), "{script}");
    }
}

#[test]
fn flags_before_the_script_are_checked_against_its_command() {
    let before = job("launch --cpu --beta 0.3 --loss_type ipo,sft --no_disable_dropout dpo.py", "");
    let after = job("dpo", "--cpu --beta 0.3 --loss_type ipo sft --disable_dropout false");
    assert_eq!(before.job.options, after.job.options);
    assert!(refusal("launch --cpu --packing true kto.py", "").contains("--packing is for `shardtune sft`"));
}

#[test]
fn an_old_example_script_brings_its_data_set() {
    for (script, dataset) in [("dpo.py", "Anthropic/hh-rlhf"), ("kto.py", "trl-lib/kto-mix-14k")] {
        let args = parse(&format!("launch --cpu examples/scripts/{script} --model_name_or_path m")).unwrap();
        assert_eq!(args.job.options.data.dataset_name.unwrap(), dataset);
    }
}

#[test]
fn a_rank_makes_the_launchers_options_of_what_it_is_sent() {
    for script in ["dpo.py", "kto.py"] {
        let args = job(&format!("launch --cpu {script}"), "--beta 0.5");
        let sent = serde_json::from_str(&serde_json::to_string(&args.values).unwrap()).unwrap();
        assert_eq!(JobConfig::new(&sent).unwrap().options, args.job.options);
    }
}
