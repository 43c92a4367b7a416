//! Rows that are not chats: Alpaca's, those of any other shape, and those whose fields forbid training them.

use serde_json::{Value, json};

use crate::Case;

fn exchange() -> Value {
    json!([{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "High."}])
}

#[test]
fn alpaca_rows_are_a_users_turn_and_a_trained_reply() {
    let case = Case::new();
    let rows = [
        json!({"instruction": "Name a fish.", "input": "", "output": "Cod."}),
        json!({"instruction": "Add.", "input": "2, 2", "output": 4, "system": "Be brief.", "history": []}),
        json!({"instruction": "More?", "output": "Eel.", "history": [["A fish?", "Cod."]]}),
        json!({"instruction": "i", "output": "o", "text": "whole"}),
    ];
    let expected = [
        "<turn>user:Name a fish.<end>\n<turn>assistant:⟦Cod.<end>\n⟧",
        "<turn>system:Be brief.<end>\n<turn>user:Add.\n2, 2<end>\n<turn>assistant:⟦4<end>\n⟧",
        "<turn>user:A fish?<end>\n<turn>assistant:⟦Cod.<end>\n⟧<turn>user:More?<end>\n<turn>assistant:⟦Eel.<end>\n⟧",
        "<s>⟦whole</s>⟧",
    ];
    assert_eq!(case.shown(&case.rows(&rows, json!({}))), expected);
    let table = case.write("rows.csv", "Instruction,Input,Output\nName a fish.,,Cod.\n");
    assert_eq!(case.shown(&json!({"dataset_name": table})), expected[..1]);
    case.refuses(&case.rows(&[json!({"instruction": "i", "output": " "})], json!({})), "`output` is empty");
}

#[test]
fn a_model_with_no_template_gets_alpacas_prompt_and_exports_it() {
    let case = Case::with_config(json!({}));
    let rows = [
        json!({"instruction": "Name a fish.", "input": "", "output": "Cod."}),
        json!({"instruction": "Add.", "input": "2, 2", "output": "4"}),
        json!({"instruction": "More?", "output": "Eel.", "system": "Be brief.", "history": [["A fish?", "Cod."]]}),
    ];
    let prepared = case.prepare(&case.rows(&rows, json!({})));
    let expected = [
        "<s>Below is an instruction that describes a task. Write a response that appropriately completes the \
         request.\n\n### Instruction:\nName a fish.\n\n### Response:\n⟦Cod.</s>⟧",
        "<s>Below is an instruction that describes a task, paired with an input that provides further context. Write \
         a response that appropriately completes the request.\n\n### Instruction:\nAdd.\n\n### Input:\n2, 2\n\n\
         ### Response:\n⟦4</s>⟧",
        "<s>Be brief.\n\n### Instruction:\nA fish?\n\n### Response:\n⟦Cod.</s>⟧\n\n### Instruction:\nMore?\n\n\
         ### Response:\n⟦Eel.</s>⟧",
    ];
    assert_eq!(case.show(&prepared), expected);

    let exported = Case::with_config(json!({"chat_template": prepared.chat_template.unwrap()}));
    assert_eq!(exported.shown(&exported.rows(&rows[..1], json!({}))), expected[..1]);
}

#[test]
fn row_templates_make_turns_of_any_fields() {
    let case = Case::new();
    let templates = json!({
        "prompt_template": r"{{ question }}{% if hint %}\n({{ hint }}){% endif %}",
        "completion_template": "{{ row['the answers'][0] }}",
    });
    let rows = [
        json!({"id": 1, "Question": "{{ 7 * 7 }}?", "the answers": ["No", "Never"], "text": "other"}),
        json!({"question": "Tide?", "hint": "Hull", "the answers": [4.5], "system": "S", "chosen": "x"}),
    ];
    let prepared = case.prepare(&case.rows(&rows, templates.clone()));
    let expected = [
        "<turn>user:{{ 7 * 7 }}?<end>\n<turn>assistant:⟦No<end>\n⟧",
        "<turn>system:S<end>\n<turn>user:Tide?\n(Hull)<end>\n<turn>assistant:⟦4.5<end>\n⟧",
    ];
    assert_eq!(case.show(&prepared), expected);
    assert!(
        prepared.notes.contains(&"Fields not read: `chosen`, `id`, `text`.".to_owned()),
        "{:?}",
        prepared.notes
    );

    for (row, message) in [
        (
            json!({"query": "Q", "the answers": ["A"]}),
            "--prompt_template needs a field that this row lacks: `hint`, `question`",
        ),
        (json!({"question": "Q", "the answers": [""]}), "--completion_template makes no text of this row"),
        (
            json!({"question": "Q", "the answers": [exchange()]}),
            "--completion_template prints messages as Python would",
        ),
        (json!({"q": "Q"}), "name no field of this row. The fields are: `q`"),
    ] {
        case.refuses(&case.rows(&[row], templates.clone()), message);
    }
    for (options, message) in [
        (json!({"prompt_template": "{{ a }}"}), "give both"),
        (
            json!({"prompt_template": "{question}", "completion_template": "{{ a }}"}),
            "--prompt_template names no field",
        ),
        (
            json!({"prompt_template": "{{ a }}", "completion_template": "{{ b"}),
            "--completion_template fails: syntax error",
        ),
    ] {
        case.refuses(&case.rows(&rows, options), message);
    }
}

#[test]
fn the_error_for_unknown_fields_proposes_flags_that_work() {
    let case = Case::new();
    for (row, prompt, completion, turns) in [
        (
            json!({"id": 7, "answer": "A", "question": "Q"}),
            "{{ question }}",
            "{{ answer }}",
            "Q<end>\n<turn>assistant:⟦A",
        ),
        (
            json!({"instruction": "Q", "context": "C", "response": "A"}),
            r"{{ instruction }}\n{{ context }}",
            "{{ response }}",
            "Q\nC<end>\n<turn>assistant:⟦A",
        ),
        (
            json!({"'; rm": 0, "in English": "Q", "fr": "A"}),
            r#"{{ row["in English"] }}"#,
            "{{ fr }}",
            "Q<end>\n<turn>assistant:⟦A",
        ),
    ] {
        let row = [row];
        case.refuses(
            &case.rows(&row, json!({})),
            &format!("--prompt_template '{prompt}' --completion_template '{completion}'"),
        );
        let options = case.rows(&row, json!({"prompt_template": prompt, "completion_template": completion}));
        assert_eq!(case.shown(&options), [format!("<turn>user:{turns}<end>\n⟧")]);
    }
    let whole = [json!({"id": 1, "conversation": exchange()})];
    case.refuses(&case.rows(&whole, json!({})), "give --dataset_text_field 'conversation'");
    let shown = case.shown(&case.rows(&whole, json!({"dataset_text_field": "conversation"})));
    assert_eq!(shown, ["<turn>⟦user:Tide?<end>\n<turn>assistant:High.<end>\n⟧"]);
    let in_cell = [json!({"conversation": exchange().to_string()})];
    assert_eq!(case.shown(&case.rows(&in_cell, json!({"dataset_text_field": "conversation"}))), shown);
    let unasked = [json!({"prompt": "Tide?", "chosen": [exchange()[1]]})];
    case.refuses(
        &case.rows(&unasked, json!({"dataset_text_field": "chosen"})),
        "replies without their question",
    );
}

#[test]
fn fields_that_change_a_rows_meaning_refuse_it() {
    let case = Case::new();
    let (question, reply) = (exchange()[0].clone(), exchange()[1].clone());
    let showing = |part| json!({"messages": [{"role": "user", "content": [part]}, reply]});
    for (row, message) in [
        (json!({"conversations": [question], "chosen": reply, "rejected": reply}), "for preference training"),
        (json!({"prompt": "Q", "chosen": "A", "rejected": "B"}), "for preference training"),
        (json!({"instruction": "Q", "output": "A", "rejected_response": "B"}), "for preference training"),
        (
            json!({"input": {"messages": [question]}, "preferred_output": [reply], "non_preferred_output": [reply]}),
            "for preference training",
        ),
        (json!({"messages": exchange(), "chosen": "Other.", "rejected": "High."}), "for preference training"),
        (
            json!({"messages": exchange(), "label": false}),
            "`label` is false, which marks a bad reply. That is for preference",
        ),
        (json!({"prompt": "Q", "completion": "A", "label": "False"}), "`label` is false"),
        (json!({"instruction": "Q", "output": "A", "kto_tag": false}), "`kto_tag` is false"),
        (json!({"messages": exchange(), "images": ["a.jpg"]}), "`images` holds media"),
        (json!({"text": "A cat.", "image": {"path": "a.jpg"}}), "`image` holds media"),
        (
            json!({"messages": [{"role": "user", "content": "Q", "images": ["a"]}, reply]}),
            "message 1: `images` holds media",
        ),
        (
            showing(json!({"type": "image_url", "image_url": {"url": "a"}})),
            "part 1: its type is `image_url`. Only text",
        ),
        (showing(json!({"type": "input_audio"})), "its type is `input_audio`. Only text"),
        (showing(json!({"image": "a.jpg"})), "its type is `image`. Only text"),
        (showing(json!({"type": "chart"})), "its type is `chart`, which is none of"),
        (json!({"instruction": "Q", "output": ["good", "bad"]}), "for preference training"),
        (json!({"text": "Cheese.", "label": false}), "`label` is false"),
        (
            json!({"messages": exchange(), "image_url": "https://example.com/a.jpg"}),
            "`image_url` holds media",
        ),
        (json!({"prompt": exchange(), "completion": [question]}), "the chat has no reply"),
        (json!({"messages": [question], "answer": "High."}), "the chat has no reply"),
    ] {
        case.refuses(&case.rows(&[row], json!({"allow_lost_content": true})), message);
    }
}

#[test]
fn media_is_refused_in_any_row_and_any_message() {
    let case = Case::new();
    let asking = |content: Value| json!({"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "A"}]});
    let result = |part: Value| {
        let (question, reply) =
            (json!({"role": "user", "content": "Q"}), json!({"role": "assistant", "content": "A"}));
        json!({"messages": [question, {"role": "tool", "content": [part]}, reply]})
    };
    let pair = json!({"prompt": asking(json!([{"type": "video", "path": "a.mp4"}]))["messages"], "completion": exchange()});
    for (row, cause) in [
        (json!({"messages": exchange(), "image": {"bytes": null, "path": "a.png"}}), "`image` holds media"),
        (json!({"input_ids": [1, 2], "input_features": [[0.5]]}), "`input_features` holds media"),
        (asking(json!([{"type": "text", "text": "Q"}, {"type": "image"}])), "part 2: its type is `image`"),
        (asking(json!({"type": "audio", "url": "a.wav"})), "its type is `audio`"),
        (pair, "its type is `video`"),
        (result(json!({"type": "image", "text": null})), "its type is `image`"),
        (result(json!({"type": "image", "url": "a.png"})), "its type is `image`"),
    ] {
        let mut rows = vec![json!({"messages": exchange()}); 2000];
        rows.push(row);
        let options = case.rows(&rows, json!({"allow_lost_content": true}));
        for words in ["line 2001", cause, "remove such rows"] {
            case.refuses(&options, words);
        }
    }
    let captioned = json!({"caption": "A cat.", "image": "a.png"});
    case.refuses(&case.rows(&[captioned], json!({"dataset_text_field": "caption"})), "`image` holds media");
}

#[test]
fn the_same_names_with_another_meaning_are_only_listed() {
    let case = Case::new();
    let rows = [
        json!({"text": "A dull film.", "label": 0, "system": "S", "image": "https://example.com/a.jpg", "rejected": "False"}),
        json!({"messages": exchange(), "label": true, "images": [], "rejected": false, "source": null}),
        json!({"messages": exchange(), "prompt": "Tide?", "chosen": exchange(), "rejected": "Cheese."}),
    ];
    let prepared = case.prepare(&case.rows(&rows, json!({})));
    assert_eq!(prepared.statistics.rows, 3);
    let unread =
        "Fields not read: `chosen`, `image`, `images`, `label`, `prompt`, `rejected`, `source`, `system`.";
    assert!(prepared.notes.contains(&unread.to_owned()), "{:?}", prepared.notes);
}

#[test]
fn a_call_in_the_wrong_place_is_refused() {
    let case = Case::new();
    let in_system = json!({"instruction": "i", "output": "o", "system": [{"type": "tool_use", "name": "f"}]});
    case.refuses(&case.rows(&[in_system], json!({})), "line 1: the chat template leaves out a tool call");
    let call = json!({"function": {"name": "f", "function": {}}});
    let nested = json!({"messages": [{"role": "assistant", "tool_calls": [call]}]});
    case.refuses(&case.rows(&[nested], json!({})), "call 1 has a `function` inside its `function`");
}
