//! Chats in the forms that people write, on templates that each take only some of them.

use proptest::prelude::*;
use proptest::test_runner::TestRunner;
use serde_json::{Value, json};

use crate::{Case, assert_warns, seeded};

/// A template whose turns hold `body`, after `opening`.
fn template(opening: &str, body: &str) -> String {
    format!(
        "<s>{opening}{{% for m in messages %}}{{{{ m.role }}}}:{body}<end>{{% endfor %}}\
         {{{{ 'assistant:' if add_generation_prompt }}}}"
    )
}

/// Writes the name and then `arguments` of each call `c`, whose function is `f`.
fn calling(arguments: &str) -> String {
    let calls = format!(
        "{{% for c in m.tool_calls %}}{{% set f = c.function %}}{{{{ f.name }}}} {arguments};{{% endfor %}}"
    );
    template("{% for t in tools or [] %}{{ t | tojson }}{% endfor %}", &format!("{{{{ m.content }}}}{calls}"))
}

const TOJSON: &str = "{{ f.arguments | tojson }}";

fn message_of(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

fn call(arguments: Value) -> Value {
    let call =
        json!({"id": "call_1", "type": "function", "function": {"name": "tide", "arguments": arguments}});
    json!({"role": "assistant", "content": null, "tool_calls": [call]})
}

fn asked(replies: &[Value]) -> Value {
    let messages = [&[message_of("user", "Q")], replies].concat();
    json!({"messages": messages})
}

impl Case {
    fn with_template(&self, template: &str, row: &Value, mut options: Value) -> Value {
        options["chat_template_path"] = self.write("template.jinja", template).into();
        self.rows(std::slice::from_ref(row), options)
    }

    /// The whole row, less its BOS.
    #[track_caller]
    fn rendered(&self, template: &str, row: &Value) -> String {
        self.shown(&self.with_template(template, row, json!({})))[0]
            .replace(['⟦', '⟧'], "")
            .replacen("<s>", "", 1)
    }

    #[track_caller]
    fn replies(&self, template: &str, row: &Value) -> String {
        self.shown(&self.with_template(template, row, json!({"assistant_only_loss": true}))).remove(0)
    }
}

#[test]
fn text_and_typed_parts_render_alike_on_every_kind_of_template() {
    let case = Case::new();
    let rows = [
        [json!("Is it in?"), json!("Not yet.")],
        [
            json!([{"type": "text", "text": "Is it in?"}]),
            json!([{"type": "text", "text": "Not yet.", "image": null}]),
        ],
        [
            json!([{"type": "text", "value": "Is it "}, "in?"]),
            json!({"type": "output_text", "text": "Not yet."}),
        ],
    ];
    for body in [
        "{% if m.content is string %}{{ m.content }}{% endif %}",
        "{{ m.content | trim }}",
        "{{ m.content + '' }}",
        "{{ m.content if m.content is string else m.content | tojson }}",
        "{% for part in m.content %}{{ part.text }}{% endfor %}",
    ] {
        for [question, reply] in rows.clone() {
            let row = json!({"messages": [message_of("user", question), message_of("assistant", reply)]});
            assert_eq!(
                case.rendered(&template("", body), &row),
                "user:Is it in?<end>assistant:Not yet.<end>",
                "{body}"
            );
        }
    }
}

#[test]
fn a_template_that_takes_both_forms_gets_the_rows_own() {
    let case = Case::new();
    let joins =
        template("", "{{ m.content if m.content is string else m.content | join('+', attribute='text') }}");
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    assert_eq!(
        case.rendered(&joins, &asked(&[message_of("assistant", parts)])),
        "user:Q<end>assistant:a+b<end>"
    );
    let either = calling("{{ f.arguments if f.arguments is string else f.arguments | tojson }}");
    let compact = asked(&[call(r#"{"port":"Hull"}"#.into())]);
    assert_eq!(case.rendered(&either, &compact), r#"user:Q<end>assistant:tide {"port":"Hull"};<end>"#);
}

#[test]
fn arguments_reach_the_template_as_an_object_or_as_text() {
    let case = Case::new();
    let (object, text) = (json!({"port": "Hull"}), r#"{"port": "Hull"}"#);
    for written in [TOJSON, "{{ f.arguments }}", "{{ f.arguments + '' }}"] {
        for arguments in [object.clone(), text.into()] {
            let shown = case.replies(&calling(written), &asked(&[call(arguments)]));
            assert_eq!(shown, format!("<s>user:Q<end>assistant:⟦tide {text};<end>⟧"), "{written}");
        }
    }
    let by_name = calling("{% for k, v in f.arguments.items() %}{{ k }}={{ v }}{% endfor %}");
    let twice = Value::from(text).to_string();
    assert_eq!(
        case.rendered(&by_name, &asked(&[call(twice.into())])),
        "user:Q<end>assistant:tide port=Hull;<end>"
    );
    let broken = case.with_template(&by_name, &asked(&[call("{port".into())]), json!({}));
    case.refuses(&broken, "line 1: a call in message 2: its `arguments` are not valid JSON");
}

#[test]
fn every_spelling_of_a_call_and_its_result_gives_one_row() {
    let case = Case::new();
    let (function, arguments) =
        (json!({"name": "tide", "arguments": {"port": "Hull"}}), json!({"port": "Hull"}));
    let (tool, result) = (json!({"name": "tide"}), r#"{"height": 4}"#);
    let tools = json!([{"type": "function", "function": tool}]);
    let chat = |call: Value, result: Value| json!({"messages": [message_of("user", "Q"), call, result, message_of("assistant", "In.")], "tools": tools.to_string()});
    let from = |speaker, value: &str| json!({"from": speaker, "value": value});
    let older =
        json!({"role": "assistant", "function_call": {"name": "tide", "arguments": arguments.to_string()}});
    let rows = [
        chat(call(arguments.clone()), message_of("tool", result)),
        chat(
            json!({"role": "assistant", "tool_calls": [function]}),
            message_of("tool", json!({"height": 4})),
        ),
        chat(
            message_of("assistant", json!([{"type": "tool_call", "value": function.to_string()}])),
            message_of("tool", json!([{"type": "text", "value": result}])),
        ),
        chat(
            message_of(
                "assistant",
                json!([{"type": "tool_use", "id": "a", "name": "tide", "input": arguments}]),
            ),
            message_of("user", json!([{"type": "tool_result", "tool_use_id": "a", "content": result}])),
        ),
        json!({
            "messages": [message_of("user", "Q"), older, message_of("function", result), message_of("assistant", "In.")],
            "functions": [tool],
        }),
        json!({
            "conversations": [
                from("human", "Q"), from("function_call", &function.to_string()), from("observation", result), from("gpt", "In."),
            ],
            "tools": [tools[0].to_string()],
        }),
    ];
    for row in rows {
        assert_eq!(
            case.replies(&calling(TOJSON), &row),
            r#"<s>{"type": "function", "function": {"name": "tide"}}user:Q<end>assistant:⟦tide {"port": "Hull"};<end>⟧tool:{"height": 4}<end>assistant:⟦In.<end>⟧"#,
            "{row}"
        );
    }
}

#[test]
fn templates_get_the_wrapping_the_ids_and_the_null_that_they_insist_on() {
    let case = Case::new();
    let mut row =
        asked(&[call(json!({"port": "Hull"})), message_of("tool", "high"), message_of("assistant", "In.")]);
    row["tools"] = json!([{"name": "tide", "parameters": {"properties": {"port": {}}}}]);
    let strict = template(
        "{% for t in tools or [] %}{{ t.function.name }}({{ t.function.parameters.properties | join }}){% endfor %}",
        "{% if m.content is none %}{% for c in m.tool_calls %}{{ raise_exception('id') if c.id | length != 9 }}\
         {{ c.id }} {{ c.name }} {{ c.arguments | tojson }}{% endfor %}{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}",
    );
    assert_eq!(
        case.rendered(&strict, &row),
        r#"tide(port)user:Q<end>assistant:call00001 tide {"port": "Hull"}<end>tool:call00001high<end>assistant:In.<end>"#
    );
}

#[test]
fn parameters_are_found_however_a_tool_lists_them() {
    let case = Case::new();
    let picking = template(
        "{% for t in tools or [] %}{{ t.name }}({{ t.parameters.properties | join }}){% endfor %}",
        "{{ m.content }}",
    );
    let properties = json!({"port": {"type": "string"}});
    let schema = json!({"type": "object", "properties": properties});
    for (name, parameters) in [
        ("input_schema", schema.clone()),
        ("parameters", schema.to_string().into()),
        ("parameters", properties),
    ] {
        let mut row = asked(&[message_of("assistant", "A")]);
        row["tools"] = json!([{"name": "tide", name: parameters}]);
        assert_eq!(case.rendered(&picking, &row), "tide(port)user:Q<end>assistant:A<end>", "{row}");
    }
}

#[test]
fn a_result_keeps_all_its_members_and_is_tagged_once() {
    let case = Case::new();
    let tagging = template(
        "",
        "{{ '<tool_response>' + m.content + '</tool_response>' if m.role == 'tool' else m.content }}",
    );
    for (result, inside) in [
        (json!("<tool_response>\nhigh\n</tool_response>"), "high"),
        (
            json!([{"type": "text", "text": "hit", "score": 3}]),
            r#"[{"type": "text", "text": "hit", "score": 3}]"#,
        ),
        (json!(4.5), "4.5"),
    ] {
        let rendered =
            case.rendered(&tagging, &asked(&[message_of("assistant", "A"), message_of("tool", result)]));
        assert_eq!(
            rendered,
            format!("user:Q<end>assistant:A<end>tool:<tool_response>{inside}</tool_response><end>")
        );
    }
}

#[test]
fn arguments_that_a_template_sorts_are_all_found() {
    let case = Case::new();
    let arguments: Value =
        (0..200).rev().map(|key| (format!("key{key:03}"), format!("value{key}"))).collect();
    let row = asked(&[call(arguments)]);
    let sorting = |slice: &str| {
        calling(&format!(
            "{{% for k, v in (f.arguments | dictsort){slice} %}}{{{{ k }}}}={{{{ v }}}},{{% endfor %}}"
        ))
    };
    case.prepare(&case.with_template(&sorting(""), &row, json!({})));
    case.refuses(&case.with_template(&sorting("[-199:]"), &row, json!({})), "leaves out the arguments");
}

#[test]
fn reasoning_goes_where_the_template_looks_for_it() {
    let case = Case::new();
    let parts = json!([{"type": "reasoning", "value": "Moon."}, {"type": "text", "value": "High."}]);
    let field =
        json!({"role": "assistant", "content": "High.", "reasoning_content": "", "thinking": "Moon."});
    let steps = json!({"role": "assistant", "content": "High.", "reasoning": ["Moon."]});
    let tagged = message_of("assistant", "<think>\nMoon.\n</think>\n\nHigh.");
    for (body, expected) in [
        ("{{ m.reasoning_content }}/{{ m.content }}", "Moon./High."),
        ("{{ m.reasoning }}/{{ m.content }}", "Moon./High."),
        ("{% for part in m.content %}{{ part.thinking }}/{{ part.text }}{% endfor %}", "Moon.//High."),
        ("{{ m.content }}{# <think> #}", "<think>\nMoon.\n</think>\n\nHigh."),
    ] {
        for reply in [message_of("assistant", parts.clone()), field.clone(), steps.clone(), tagged.clone()] {
            let rendered = case.rendered(&template("", body), &asked(&[reply]));
            assert!(rendered.ends_with(&format!("assistant:{expected}<end>")), "{body}: {rendered}");
        }
    }
}

#[test]
fn a_system_column_or_a_developer_role_becomes_the_system_message() {
    let case = Case::new();
    let known_roles = template("", "{{ m.content if m.role in ['system', 'user', 'assistant'] }}");
    let turns = [message_of("user", "Hi"), message_of("assistant", "Ahoy")];
    let opened = |role| [&[message_of(role, "Be a sailor.")], &turns[..]].concat();
    for row in [
        json!({"system": "Be a sailor.", "conversations": turns}),
        json!({"system": "Be a sailor.", "prompt": turns[..1], "completion": turns[1..]}),
        json!({"system": "Be a pirate.", "messages": opened("system")}),
        json!({"system": "", "messages": opened("developer")}),
    ] {
        assert_eq!(
            case.rendered(&known_roles, &row),
            "system:Be a sailor.<end>user:Hi<end>assistant:Ahoy<end>"
        );
    }
    let pair = json!({"system": "S", "prompt": turns[..1], "completion": turns[1..]});
    let shown = case.shown(&case.with_template(&known_roles, &pair, json!({})));
    assert_eq!(shown, ["<s>system:S<end>user:Hi<end>assistant:⟦Ahoy<end>⟧"]);
}

#[test]
fn a_message_of_weight_zero_is_never_trained() {
    let case = Case::new();
    let plain = template("", "{{ m.content }}");
    let weighted = |role, content, weight: Value| json!({"role": role, "content": content, "weight": weight});
    let row = asked(&[
        weighted("assistant", "Five.", 0.into()),
        message_of("user", "No"),
        weighted("assistant", "Four.", 1.into()),
    ]);
    assert_eq!(
        case.replies(&plain, &row),
        "<s>user:Q<end>assistant:Five.<end>user:No<end>assistant:⟦Four.<end>⟧"
    );
    let prepared = case.prepare(&case.with_template(&plain, &row, json!({})));
    assert_eq!(
        case.show(&prepared),
        ["<s>⟦user:Q<end>assistant:⟧Five.<end>⟦user:No<end>assistant:Four.<end>⟧"]
    );
    assert!(prepared.notes.contains(&"Messages of weight 0 are left untrained in 1 row.".to_owned()));

    let by_turn = json!({"messages": [{"role": "user", "content": "Q", "loss_weight": 0.0}, message_of("assistant", "A")]});
    assert_eq!(
        case.shown(&case.with_template(&plain, &by_turn, json!({}))),
        ["<s>user:Q<end>assistant:⟦A<end>⟧"]
    );
    let half = asked(&[weighted("assistant", "A", 0.5.into())]);
    case.refuses(&case.with_template(&plain, &half, json!({})), "message 2: `weight` is 0.5");
    let mixed = json!({"messages": [weighted("system", "S", 0.into()), weighted("user", "Q", 1.into()), message_of("assistant", "A")]});
    case.refuses(&case.with_template(&plain, &mixed, json!({})), "their weights differ");
}

#[test]
fn a_weight_covers_every_span_of_its_message_and_no_other() {
    let case = Case::new();
    let block = |text: &str| format!("{{% generation %}}{text}{{% endgeneration %}}");
    let (name, content) = (block("{{ c.function.name }}"), block("{{ m.content }}"));
    // As in Gemma 4, a call's result comes before the text of the message that made it.
    let interleaving = format!(
        "<s>{{% for m in messages %}}{{% if m.role == 'user' %}}{{{{ m.content }}}}:{{% elif m.role == 'assistant' %}}\
         {{% set next = loop.nextitem %}}{{% for c in m.tool_calls %}}{name}({{{{ next.content }}}}){{% endfor %}}{content}{}\
         {{% endif %}}{{% endfor %}}",
        block("<end>")
    );
    for (weights, expected) in
        [([0, 1], "<s>Q:tide(high)Wait.<end>⟦In.<end>⟧"), ([1, 0], "<s>Q:⟦tide⟧(high)⟦Wait.<end>⟧In.<end>")]
    {
        let mut row = asked(&[call(json!({})), message_of("tool", "high"), message_of("assistant", "In.")]);
        row["messages"][1]["content"] = "Wait.".into();
        row["messages"][1]["weight"] = weights[0].into();
        row["messages"][3]["weight"] = weights[1].into();
        let options = json!({"assistant_only_loss": true, "allow_lost_content": true});
        assert_eq!(case.shown(&case.with_template(&interleaving, &row, options)), [expected]);
        let one_block = format!("<s>{}", block("{{ messages | map(attribute='content') | join }}"));
        let options = case.with_template(&one_block, &row, json!({"allow_lost_content": true}));
        case.refuses(&options, "does not mark each of the assistant's messages apart");
    }
}

#[test]
fn a_row_that_would_lose_a_part_is_refused_unless_that_is_accepted() {
    let case = Case::new();
    let plain = template("", "{{ m.content }}");
    let thought = json!({"role": "assistant", "content": "High.", "reasoning_content": "Moon is full."});
    let mut with_tool = asked(&[message_of("assistant", "Ask tide.")]);
    with_tool["tools"] = json!([{"name": "tide"}]);
    let mut with_parameter = with_tool.clone();
    with_parameter["tools"][0]["parameters"] = json!({"properties": {"port": {}}});
    let names_only = template("{{ tools | map(attribute='name') | join }}", "{{ m.content }}");
    let splitting = template("", "{{ m.content.split('</think>')[-1] }}");
    let mut two_calls = call(json!({}));
    two_calls["tool_calls"] = json!([two_calls["tool_calls"][0], two_calls["tool_calls"][0]]);
    let first_call = calling(TOJSON).replace("in m.tool_calls", "in (m.tool_calls or [])[:1]");
    let cases = [
        (
            &plain,
            asked(&[call(json!({"port": "Hull"}))]),
            "a tool call of message 2 (assistant): it writes no tool calls",
        ),
        (&plain, asked(&[thought]), "the reasoning of message 2 (assistant): it writes no reasoning"),
        (&plain, with_tool, "the tool `tide`"),
        (&names_only, with_parameter, "the tool `tide` or one of its parameters"),
        (
            &splitting,
            asked(&[message_of("assistant", "Close with </think> then."), message_of("assistant", "A")]),
            "the text of message 2",
        ),
        (&first_call, asked(&[two_calls]), "a tool call of message 2"),
        (&calling(""), asked(&[call(json!({"port": "Q"}))]), "the arguments of a tool call of message 2"),
        (
            &template("", "{{ m.content if m.role != 'tool' }}"),
            asked(&[message_of("assistant", "ok"), message_of("tool", "ok"), message_of("assistant", "ok")]),
            "the tool's result in message 3 (tool)",
        ),
        (
            &template("", "{{ m.content[:20] }}"),
            asked(&[message_of("assistant", "It is in, and goes out at six.")]),
            "the text of message 2",
        ),
        (
            &splitting,
            asked(&[message_of("assistant", "<think>Moon.</think>High.")]),
            "the reasoning of message 2",
        ),
    ];
    for (template, row, part) in cases {
        for assistant_only_loss in [false, true] {
            let options =
                case.with_template(template, &row, json!({"assistant_only_loss": assistant_only_loss}));
            case.refuses(&options, &format!("rows.jsonl: line 1: the chat template leaves out {part}"));
            case.refuses(&options, "give --allow_lost_content");
        }
        let accepted = case.prepare(&case.with_template(template, &row, json!({"allow_lost_content": true})));
        assert_warns(&accepted, "The chat template leaves content out in 1 row");
    }
}

#[test]
fn trimming_and_hiding_earlier_reasoning_are_counted() {
    let case = Case::new();
    let hiding = template("", "{{ m.reasoning_content if loop.last }}{{ m.content | trim }}");
    let reply = |text, thought| json!({"role": "assistant", "content": text, "reasoning_content": thought});
    let row = asked(&[reply("High.", "Moon."), message_of("user", "Now?\n"), reply("Low.", "Later.")]);
    let prepared = case.prepare(&case.with_template(&hiding, &row, json!({})));
    let notes = prepared.notes.join(" ");
    assert!(notes.contains("trims the spaces around a message in 1 row"), "{notes}");
    assert!(notes.contains("hides the reasoning of earlier turns, as at inference, in 1 row"), "{notes}");
    let whole = case.prepare(&case.with_template(&hiding, &asked(&[reply("Low.", "Later.")]), json!({})));
    assert!(!whole.notes.join(" ").contains("The chat template"), "{:?}", whole.notes);
}

/// Texts repeat, and are the template's own words, so finding one in the rendering proves nothing.
#[test]
fn a_chat_is_refused_exactly_if_the_template_drops_one_of_its_messages() {
    let case = Case::new();
    let roles = prop::sample::select(vec!["system", "user", "assistant", "tool"]);
    let texts = prop::sample::select(vec!["ok", "user", "a \"b\"\n", "数据", "...", " "]);
    let check = |(dropped, turns): (&str, Vec<(&str, &str)>)| {
        let body =
            format!("{{{{ m.content | tojson(ensure_ascii=true) if m.role != '{dropped}' or loop.last }}}}");
        let messages = turns.iter().chain(&[("assistant", "ok")]).map(|&(role, text)| message_of(role, text));
        let options = case.with_template(
            &template("", &body),
            &json!({"messages": Vec::from_iter(messages)}),
            json!({}),
        );
        let is_refused = case.try_prepare(&options, shardtune_data::Split::Train, crate::LIMITS).is_err();
        prop_assert_eq!(is_refused, turns.iter().any(|&(role, text)| role == dropped && text != " "));
        Ok(())
    };
    let chats = (roles.clone(), prop::collection::vec((roles, texts), 0..4));
    TestRunner::new(seeded(30)).run(&chats, check).unwrap();
}
