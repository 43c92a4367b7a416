//! Each format of preference row, and the rows that are refused.

use serde_json::{Value, json};
use shardtune_data::{Preview, PreviewStyle};

use crate::{Case, assert_warns};

const ASKED: &str = "<turn>user:Q<end>\n<turn>assistant:";

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

fn reply(text: &str) -> Value {
    json!({"role": "assistant", "content": text})
}

fn paired() -> Value {
    json!({"row_kind": "paired"})
}

fn unpaired() -> Value {
    json!({"row_kind": "unpaired"})
}

/// The pair of the replies `A` and `B` to a rendered `prompt`.
fn chat_pair(prompt: &str) -> String {
    format!("{prompt}⟦A<end>\n⟧|{prompt}⟦B<end>\n⟧")
}

#[test]
fn text_pairs_are_split_where_trl_splits_them() {
    let case = Case::new();
    for (row, wanted) in [
        (json!({"prompt": "Q:", "chosen": "A", "rejected": "B</s>"}), "<s>Q:⟦A</s>⟧|<s>Q:⟦B</s>⟧"),
        (json!({"prompt": "Q:", "chosen": "", "rejected": 4}), "<s>Q:⟦</s>⟧|<s>Q:⟦4</s>⟧"),
        (
            json!({"chosen": "Sky is blue", "rejected": "Sky is red"}),
            "<s>Sky is⟦ blue</s>⟧|<s>Sky is⟦ red</s>⟧",
        ),
        (json!({"chosen": "é is é", "rejected": "é isè"}), "<s>é is⟦ é</s>⟧|<s>é is⟦è</s>⟧"),
        (json!({"chosen": "Q yé", "rejected": "Q yés"}), "<s>Q y⟦é</s>⟧|<s>Q y⟦és</s>⟧"),
        (json!({"chosen": "yes ", "rejected": "no"}), "<s>⟦yes </s>⟧|<s>⟦no</s>⟧"),
        (json!({"chosen": "", "rejected": "no"}), "<s>⟦</s>⟧|<s>⟦no</s>⟧"),
        (
            json!({"prompt": "Q:", "chosen": r#"{"role": "admin"}"#, "rejected": "[1]"}),
            r#"<s>Q:⟦{"role": "admin"}</s>⟧|<s>Q:⟦[1]</s>⟧"#,
        ),
    ] {
        assert_eq!(case.shown(&case.rows(&[row], paired())), [wanted]);
    }
    let misnamed = json!({"problem": "Q", "chosen": "A", "rejected": "B"});
    assert_warns(&case.prepare(&case.rows(&[misnamed], paired())), "The prompt is empty in 1 row");
}

#[test]
fn an_answer_starts_where_its_ids_leave_the_prompts() {
    let case = Case::new();
    // The chosen answer completes the special token `<end>`, so the prompt's last two ids change.
    let row = [json!({"prompt": "Q<e", "chosen": "nd>", "rejected": "B"})];
    let prepared = case.prepare(&case.rows(&row, paired()));
    assert_eq!(case.show(&prepared), ["<s>Q⟦<end></s>⟧|<s>Q⟦<eB</s>⟧"]);
    assert_warns(&prepared, "last tokens change when the completion follows in 1 row");
    let mut split = case.shown(&case.rows(&row, unpaired()));
    split.sort();
    assert_eq!(split, ["<s>Q<e⟦B</s>⟧", "<s>Q⟦<end></s>⟧"]);
}

#[test]
fn every_format_of_a_chats_pair_gives_the_same_row() {
    let case = Case::new();
    let (q, a, b) = (user("Q"), reply("A"), reply("B"));
    let said = |from: &str, value: &str| json!({"from": from, "value": value});
    for row in [
        json!({"prompt": [q], "chosen": [a], "rejected": [b]}),
        json!({"chosen": [q, a], "rejected": [q, b]}),
        json!({"prompt": "Q", "chosen": [q, a], "rejected": [q, b], "messages": [q, a], "label": 7}),
        json!({"prompt": [q], "chosen": [q, a], "rejected": [q, b]}),
        json!({"prompt": "Q", "chosen": [a], "rejected": [b]}),
        json!({"prompt": [q], "chosen": "A", "rejected": b}),
        json!({"prompt": json!([q]).to_string(), "chosen": json!([a]).to_string(), "rejected": b.to_string()}),
        json!({"system": "", "question": "Q", "chosen": "A", "rejected": "B"}),
        json!({"input": "Q", "chosen": "A", "rejected": "B"}),
        json!({"question": "Other", "instruction": "Q", "input": "", "chosen": "A", "rejected": "B"}),
        json!({"instruction": "Q", "chosen_response": "Other", "chosen": "A", "rejected_response": "B"}),
        json!({"instruction": "Q", "output": ["A", "B"]}),
        json!({"instruction": "Q", "output": "A", "rejected_response": "B"}),
        json!({"conversations": [said("human", "Q")], "chosen": said("gpt", "A"), "rejected": said("gpt", "B")}),
        json!({"messages": [q, a], "chosen": "A", "rejected": "B"}),
        json!({"messages": [q, a], "chosen": [a], "rejected": [b]}),
        json!({"messages": [q, a], "rejected_response": "B"}),
        json!({"messages": [q, a], "rejected_messages": [q, b]}),
        json!({"input": {"messages": [q], "tools": []}, "preferred_output": [a], "non_preferred_output": [b]}),
        json!({"input": [q], "preferred_output": [a], "non_preferred_output": [b]}),
    ] {
        assert_eq!(case.shown(&case.rows(std::slice::from_ref(&row), paired())), [chat_pair(ASKED)], "{row}");
    }
}

#[test]
fn earlier_turns_belong_to_the_prompt() {
    let case = Case::new();
    let (system, q) = (json!({"role": "system", "content": "S"}), user("Q\nI"));
    let chat = |answer| json!([system, user("H"), reply("R"), q, reply(answer)]);
    let prompt = "<turn>system:S<end>\n<turn>user:H<end>\n<turn>assistant:R<end>\n<turn>user:Q\nI<end>\n<turn>assistant:";
    for row in [
        json!({"system": "S", "history": [["H", "R"]], "instruction": "Q", "input": "I", "chosen": "A", "rejected": "B"}),
        json!({"prompt": "H", "chosen": chat("A"), "rejected": chat("B")}),
        json!({"prompt": [q], "chosen": chat("A"), "rejected": chat("B")}),
    ] {
        assert_eq!(case.shown(&case.rows(&[row], paired())), [chat_pair(prompt)]);
    }
    let longer = json!({"chosen": [user("Q"), reply("A")], "rejected": [user("Q"), reply("A"), user("U"), reply("B")]});
    let wanted = format!("{ASKED}⟦A<end>\n⟧|{ASKED}⟦A<end>\n<turn>user:U<end>\n<turn>assistant:B<end>\n⟧");
    assert_eq!(case.shown(&case.rows(&[longer], paired())), [wanted]);
}

#[test]
fn tools_and_template_arguments_reach_the_prompt_and_both_answers() {
    let template = format!("{{{{ tools[0].function.name }}}}{{{{ mark }}}}{}", crate::TEMPLATE);
    let case = Case::with_config(json!({"chat_template": template}));
    let tools = json!([{"type": "function", "function": {"name": "tide"}}]);
    let (q, a, b) = ([user("Q")], [reply("A")], [reply("B")]);
    for mut row in [
        json!({"prompt": q, "chosen": a, "rejected": b, "tools": tools.to_string()}),
        json!({"input": {"messages": q, "tools": tools}, "preferred_output": a, "non_preferred_output": b}),
    ] {
        row["chat_template_kwargs"] = json!({"mark": "!"});
        assert_eq!(case.shown(&case.rows(&[row], paired())), [chat_pair(&format!("tide!{ASKED}"))]);
    }
}

#[test]
fn a_model_without_a_template_gets_instructions_in_alpacas_prompt() {
    let case = Case::with_config(json!({}));
    let row = json!({"system": "S", "question": "Q", "chosen": "A", "rejected": "B"});
    let prepared = case.prepare(&case.rows(&[row], paired()));
    let prompt = "<s>S\n\n### Instruction:\nQ\n\n### Response:\n";
    assert_eq!(case.show(&prepared), [format!("{prompt}⟦A</s>⟧|{prompt}⟦B</s>⟧")]);
    assert!(prepared.chat_template.is_some());
    let chats = json!({"prompt": [user("Q")], "chosen": "A", "rejected": "B"});
    case.refuses(&case.rows(&[chats], paired()), "the model has no chat template");
}

#[test]
fn every_format_of_a_labelled_answer_gives_the_same_row() {
    let case = Case::new();
    let (q, a) = (user("Q"), reply("A"));
    for (row, is_desirable) in [
        (json!({"prompt": [q], "completion": [a], "label": true}), true),
        (json!({"prompt": [q], "completion": [a], "label": 0, "chosen": null, "rejected": null}), false),
        (json!({"prompt": "Q", "completion": [q, a], "label": 1.0}), true),
        (json!({"messages": [q], "completion": "A", "label": "False"}), false),
        (json!({"messages": [q, a], "label": "1"}), true),
        (
            json!({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "kto_tag": false}),
            false,
        ),
        (json!({"instruction": "Q", "output": "A", "label": 3, "kto_tag": true}), true),
    ] {
        let prepared = case.prepare(&case.rows(std::slice::from_ref(&row), unpaired()));
        assert_eq!(case.show(&prepared), [format!("{ASKED}⟦A<end>\n⟧")], "{row}");
        assert_eq!(prepared.open().unwrap().row(0).is_desirable(), is_desirable, "{row}");
        assert_eq!(prepared.statistics.rows_undesirable, usize::from(!is_desirable));
    }
}

#[test]
fn tables_hold_preference_rows() {
    let case = Case::new();
    let pairs = case.write("pairs.csv", "Ratings of May\nprompt;chosen;rejected\nQ:;1;2\n");
    let options = json!({"row_kind": "paired", "dataset_name": pairs});
    assert_eq!(case.shown(&options), ["<s>Q:⟦1</s>⟧|<s>Q:⟦2</s>⟧"]);
    let labelled = case.write("labelled.csv", "prompt,completion,label\nQ,A,TRUE\nQ,B,0\nQ,C,false\n");
    let options = json!({"row_kind": "unpaired", "dataset_name": labelled});
    assert_eq!(case.prepare(&options).statistics.rows_undesirable, 2);
    case.refuses(&json!({"row_kind": "paired", "dataset_name": labelled}), "with `shardtune kto`");
}

#[test]
fn rows_of_another_kind_are_refused_with_the_command_for_them() {
    let case = Case::new();
    let chat = json!([user("Q"), reply("A")]);
    for (row, options, message) in [
        (json!({"messages": chat}), paired(), "with `shardtune sft`"),
        (json!({"messages": chat}), unpaired(), "with `shardtune sft`"),
        (json!({"text": "A"}), paired(), "with `shardtune sft`"),
        (json!("A"), unpaired(), "with `shardtune sft`"),
        (json!({"instruction": "Q", "output": "A"}), paired(), "with `shardtune sft`"),
        (json!({"instruction": "Q", "output": "A", "kto_tag": true}), paired(), "with `shardtune kto`"),
        (json!({"prompt": "Q", "completion": "A", "label": true}), paired(), "with `shardtune kto`"),
        (json!({"prompt": "Q", "good": "A", "bad": "B"}), paired(), "`prompt`, `good`, `bad`. Rename"),
        (json!({"prompt": "Q", "chosen": "A"}), paired(), "only one of the two"),
        (json!({"text": "A", "label": true}), unpaired(), "the answer in `completion`"),
        (
            json!({"prompt": "Q", "chosen": "A", "rejected": "B"}),
            json!({}),
            "`shardtune dpo` or `shardtune kto`",
        ),
        (json!({"messages": chat, "label": false}), json!({}), "use `shardtune kto`"),
    ] {
        case.refuses(&case.rows(&[row], options), message);
    }
}

#[test]
fn broken_rows_are_refused_with_the_cause() {
    let case = Case::new();
    let (q, a, b) = (user("Q"), reply("A"), reply("B"));
    let untrained = json!({"role": "assistant", "content": "B", "weight": 0});
    for (row, message) in [
        (json!({"prompt": "Q", "chosen": "A", "rejected": null}), "`rejected` is empty"),
        (json!({"prompt": "Q", "completion": "A", "chosen": null, "rejected": "B"}), "`chosen` is empty"),
        (
            json!({"prompt": "Q", "chosen": true, "rejected": "B"}),
            "field `chosen`: expected text or messages",
        ),
        (json!({"prompt": null, "chosen": "The A", "rejected": "The B"}), "`prompt` is empty"),
        (json!({"question": " ", "chosen": "A", "rejected": "B"}), "`question` is empty"),
        (json!({"chosen": [q, a], "rejected": [user("Other"), b]}), "the row has no prompt"),
        (json!({"chosen": [a], "rejected": [b]}), "the row has no prompt"),
        (json!({"prompt": [q], "chosen": [a], "rejected": [q]}), "the rejected answer: it has no message"),
        (json!({"prompt": [q], "chosen": [a], "rejected": [untrained]}), "weight 0"),
        (
            json!({"messages": [q, reply("C")], "chosen": "A", "rejected": "B"}),
            "not one of the row's answers",
        ),
        (json!({"prompt": "Q", "chosen": "A", "rejected": "B", "images": ["a.jpg"]}), "`images` holds media"),
        (json!({"completion": "A", "label": true}), "the row has no prompt"),
        (json!({"messages": [a], "label": true}), "needs a prompt and an answer"),
        (json!({"prompt": "Q", "completion": "A", "label": 0.5}), "field `label`: 0.5 is no label"),
        (json!({"prompt": "Q", "completion": "A", "label": null}), "`label` is empty"),
        (json!({"prompt": "Q", "completion": null, "label": true}), "`completion` is empty"),
    ] {
        case.refuses(&case.rows(&[row], unpaired()), message);
    }
}

#[test]
fn each_answer_is_checked_for_lost_content() {
    let case = Case::new();
    let call = json!({"role": "assistant", "content": "B", "tool_calls": [{"name": "tide"}]});
    let mut options = case.rows(&[json!({"prompt": [user("Q")], "chosen": "A", "rejected": call})], paired());
    case.refuses(&options, "with the rejected answer: the chat template leaves out a tool call of message 2");
    options["allow_lost_content"] = true.into();
    assert_warns(&case.prepare(&options), "leaves content out in 1 row");
    let mut options = case.rows(&[json!({"prompt": [user("Q")], "chosen": call, "rejected": call})], options);
    options["row_kind"] = "unpaired".into();
    assert_warns(&case.prepare(&options), "leaves content out in 1 row");
}

#[test]
fn the_preview_names_each_answer() {
    let case = Case::new();
    let preview =
        |row, options| Preview::new(&case.prepare(&case.rows(&[row], options)), &case.tokenizer, 1).unwrap();
    let pair = preview(json!({"prompt": "Q", "chosen": "A", "rejected": "BB"}), paired());
    let text = pair.render(PreviewStyle::default());
    assert!(text.starts_with("1 pair, 9 tokens, 55.6% trained; 0 truncated, 0 dropped\n"), "{text}");
    let row = "Row 1: 9 tokens, 5 trained\n  chosen: 4 tokens, 2 trained\n  > <s>Q⟦A</s>⟧\n  \
        rejected: 5 tokens, 3 trained\n  > <s>Q⟦BB</s>⟧\n";
    assert!(text.ends_with(row), "{text}");
    assert_eq!(json!(pair)["rows"][0]["documents"][1]["answer"], "rejected");

    let options = json!({"row_kind": "unpaired", "kl_batch_size": 2});
    let single = preview(json!({"prompt": "Q", "completion": "A", "label": false}), options);
    let text = single.render(PreviewStyle::default());
    assert!(text.contains("; 0 desirable and 1 undesirable\n"), "{text}");
    assert!(text.ends_with("Row 1: 4 tokens, 2 trained, undesirable\n  > <s>Q⟦A</s>⟧\n"), "{text}");
    assert_eq!(json!(single)["rows"][0]["documents"][0]["answer"], "undesirable");
}
