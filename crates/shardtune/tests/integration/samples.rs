//! `--sample_prompts` gives what `generate` makes of the same step's checkpoint, and changes no weight.

use serde_json::{Value, json};

use crate::common::Sandbox;

/// Three ranks get unequal shares of these.
pub(crate) const PROMPTS: &str =
    "The river\nseven green stones in a layer\nrank\nA token and a rank and a river\nlayer\n";
pub(crate) const SAMPLING: &str = "--sample_prompts prompts.txt --sample_max_new_tokens 6";

impl Sandbox {
    /// Asserts that the samples of `step` in the folder `out` are what `generate` makes with these `flags`.
    #[track_caller]
    pub(crate) fn assert_samples_as_generated(&self, step: u64, flags: &str) {
        let line = format!("generate out/checkpoint-{step} --max_new_tokens 6 --json {flags}");
        let generated = self.shardtune(&line).succeeds().stdout;
        let kept = |answer: &Value| json!([answer["text"], answer["tokens"], answer["ending"]]);
        let generated =
            Vec::from_iter(generated.lines().map(|line| kept(&serde_json::from_str(line).unwrap())));
        let event = self.events_of("out", "samples").into_iter().find(|event| event["step"] == step).unwrap();
        assert_eq!(Vec::from_iter(event["samples"].as_array().unwrap().iter().map(kept)), generated);
    }

    fn sampled_steps(&self) -> Vec<u64> {
        self.events_of("out", "samples").iter().map(|event| event["step"].as_u64().unwrap()).collect()
    }
}

#[test]
fn samples_come_with_each_evaluation_and_change_no_weight_under_dropout() {
    let sandbox = Sandbox::with_dropout();
    sandbox.write("prompts.txt", "The river\n");
    let evaluating = "--test_split_size 4 --eval_strategy steps --eval_steps 4 --eval_on_start";
    sandbox.job(evaluating).words(SAMPLING).succeeds();
    sandbox.job(evaluating).words("--output_dir plain").succeeds();
    sandbox.assert_same_result("out", "plain");
    assert_eq!(sandbox.sampled_steps(), [0, 4, 8]);
    assert_eq!(sandbox.events_of("out", "samples")[0]["samples"][0]["prompt"], "The river");
    sandbox.assert_samples_as_generated(4, "--prompt_file prompts.txt --bf16");
}

#[test]
fn an_adapter_samples_with_the_template_that_it_is_trained_with_and_without_evaluation_data() {
    let sandbox = Sandbox::with_bases();
    let chat = json!({"messages": [{"role": "user", "content": "river"}, {"role": "assistant", "content": "stone"}]});
    sandbox.write("chats.jsonl", format!("{chat}\n").repeat(2));
    let template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}\
                    {% if add_generation_prompt %}assistant:{% endif %}";
    sandbox.write("template.jinja", template);
    let flags = "--dataset_name chats.jsonl --chat_template_path template.jinja --additional_special_tokens <end> \
                 --use_peft --load_in_4bit --num_processes 2 --bf16 false";
    sandbox.tune(flags).words(SAMPLING).words("--sample_prompts chats.jsonl").succeeds();
    assert_eq!(sandbox.sampled_steps(), [1, 2]);
    sandbox.assert_samples_as_generated(2, "--prompt_file chats.jsonl");
}

#[test]
fn prompts_that_cannot_be_answered_are_refused_before_training() {
    let sandbox = Sandbox::with_bases();
    sandbox.tune(SAMPLING).run().failed(1, "prompts.txt");
    sandbox.write("prompts.txt", "river\n".repeat(257));
    sandbox.tune(SAMPLING).run().failed(1, "up to 256 prompts");
    sandbox.write("prompts.txt", PROMPTS);
    let endless = sandbox.tune(SAMPLING).words("--sample_max_new_tokens 1000000000000");
    endless.run().failed(1, "lower --sample_max_new_tokens");
    assert!(sandbox.events("out").is_empty());
}

#[test]
fn a_model_that_has_diverged_gets_a_warning_in_place_of_samples() {
    let sandbox = Sandbox::with_bases();
    sandbox.write("prompts.txt", "The river\n");
    let diverging = "--learning_rate 1e30 --max_steps 3 --eval_steps 1 --num_processes 2 --save_strategy no";
    let output = sandbox.tune(diverging).words(SAMPLING).run().failed(1, "the run seems to have diverged");
    assert!(output.stderr.contains("has no samples, since the logits are not finite"), "{}", output.stderr);
    assert_eq!(sandbox.events_of("out", "step").len(), 3);
}
