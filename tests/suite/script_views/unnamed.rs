//! Code that has no function name.

use perftap_tests::*;
use serde_json::json;

use super::made_up::write_stacks;

#[test]
fn unnamed_code_keeps_its_module_its_offset_and_its_build_id() {
    let lab = Lab::new();
    write_stacks(&lab, 1, &[("job!main;libz.so!0x2000;libz.so!0x1234", 40), ("job!main", 60)]);
    let window = lab.window("export --format json");
    let addresses = json!([
        {"offset": 0x1234, "function": "[unknown]", "self": 40, "total": 40},
        {"offset": 0x2000, "function": "[unknown]", "self": 0, "total": 40},
    ]);
    assert_eq!(
        window["unnamed"],
        json!([{"module": "libz.so", "path": "/made-up/libz.so", "build_id": "deadbeef", "self": 40, "addresses": addresses}])
    );
    assert_eq!(window["stacks"][1]["offsets"], json!([0x1234, 0x2000, null]));
    if have_program("go") {
        let raw = lab.sh("perftap export --format pprof -o pprof && go tool pprof -raw pprof").out;
        assert_says(&raw, &["0x1234 M=2 [unknown in libz.so]", "libz.so deadbeef"]);
    }
}

#[test]
fn over_five_percent_without_a_name_get_the_remedy_for_their_runtime() {
    let lab = Lab::new();
    let cases: [(&str, &[&str]); 4] = [
        ("job!main;libz.so!0x10", &["stripped code of libz.so", "debug package", "DEBUGINFOD_URLS"]),
        (
            "libjvm.so!call;?",
            &["jcmd PID Compiler.perfmap", "-XX:+DumpPerfMapAtExit", "-XX:+PreserveFramePointer"],
        ),
        ("node!Run;?", &["give node --perf-basic-prof"]),
        ("job!main;?", &["perf map or a jitdump"]),
    ];
    for (stack, phrases) in cases {
        write_stacks(&lab, 1, &[(stack, 6), ("job!main", 94)]);
        let summary = lab.sh("perftap report").out;
        assert_says(&summary, &["6% of the samples have no function name"]);
        assert_says(&summary, phrases);
        write_stacks(&lab, 1, &[(stack, 5), ("job!main", 95)]);
        assert_eq!(lab.window("report --json").warnings(), "");
    }
}
