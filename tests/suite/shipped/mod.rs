//! Programs get names as they are shipped: stripped, or with their symbols somewhere else.

mod debuginfod;

use perftap_tests::*;

/// Builds `tests/hosts/outlined.c` as `job`, in which `spin` is inlined into `relax`.
fn build(lab: &Lab, flags: &str) {
    lab.sh(&format!("cc -O2 -g {flags} -c {} -o job.o && cc job.o -o job", staged("outlined.c")));
}

fn record(lab: &Lab) -> Window {
    Window::all(&lab.json("OMP_NUM_THREADS=1 perftap record --json -- ./job")).remove(0)
}

fn self_share(window: &Window, function: &str) -> f64 {
    window.function(function, "self") as f64 / window.samples() as f64
}

fn total_share(window: &Window, function: &str) -> f64 {
    window.function(function, "total") as f64 / window.samples() as f64
}

/// Checks that the hottest line is the one that a file of `tests/hosts` calls so.
#[track_caller]
fn assert_hot_line(window: &Window, file: &str) {
    let hottest = &window["lines"][0];
    let place = format!("{}:{}", hottest["file"].as_str().unwrap_or_default(), hottest["line"]);
    assert!(place.ends_with(&place_of(file, "The hot line.")), "{hottest}");
}

/// Checks a window of `outlined.c` that has all its debug information.
#[track_caller]
fn assert_fully_named(window: &Window) {
    assert!(
        self_share(window, "spin") > 0.7 && total_share(window, "relax") > 0.7,
        "{}",
        window["functions"]
    );
    assert_hot_line(window, "outlined.c");
}

#[test]
fn stripped_go_has_names_lines_and_inlined_functions_even_after_its_file_has_gone() {
    if !have_program("go") {
        return;
    }
    let lab = Lab::new();
    lab.sh(&format!("cp {} .", staged("inlined.go")));
    // Each of these puts the table in another section, or Go's code at another distance from the start of `.text`.
    for (mode, linker) in [("exe", "internal"), ("pie", "internal"), ("pie", "external")] {
        lab.sh(&format!("rm -rf perftap-*; go build -buildmode={mode} -ldflags='-s -w -linkmode={linker}' -o job inlined.go"));
        let window = record(&lab);
        assert!(self_share(&window, "main.step") > 0.5, "{mode}, {linker}: {}", window["functions"]);
        let stacks = lab.sh("perftap export --format folded").out;
        assert_says(&stacks, &["main.grind;main.twice;main.step "]);
        assert_hot_line(&window, "inlined.go");

        lab.sh("rm job perftap-*/*/*.names");
        assert_eq!(lab.report()[0]["functions"], window["functions"], "{mode}, {linker}");
    }
}

/// Strips `job` as Fedora does, and leaves its function symbols in `symbols`.
const KEEP_SYMBOLS: &str = "objcopy --only-keep-debug job symbols; strip --strip-debug symbols; strip job";

#[test]
fn symbols_that_are_only_in_gnu_debugdata_are_those_that_gdb_finds() {
    if !have_program("xz") || !have_program("gdb") {
        return;
    }
    let lab = Lab::new();
    build(&lab, "");
    lab.sh(&format!("{KEEP_SYMBOLS}; xz symbols; objcopy --add-section .gnu_debugdata=symbols.xz job"));
    assert_says(&lab.sh("gdb -nx -batch -ex 'info symbol relax' job").out, &["relax in section .text"]);
    let window = record(&lab);
    assert!(self_share(&window, "relax") > 0.7 && total_share(&window, "main") > 0.7);
    lab.sh("rm job perftap-*/*/*.names");
    assert_eq!(lab.report()[0]["functions"], window["functions"]);
}

#[test]
fn gnu_debugdata_that_grows_without_bounds_is_not_read() {
    if !have_program("xz") {
        return;
    }
    let lab = Lab::new();
    build(&lab, "");
    lab.sh(&format!("{KEEP_SYMBOLS}; truncate -s 8M symbols; xz -0 symbols; objcopy --add-section .gnu_debugdata=symbols.xz job"));
    let window = record(&lab);
    assert!(window.function("relax", "total") == 0 && window.share_under("job+0x") > 0.7);
}

#[test]
fn split_dwarf_is_read_from_its_objects_and_from_a_package() {
    for version in [4, 5] {
        let lab = Lab::new();
        // The other unit comes first, so that the job's has offsets into every shared section.
        lab.sh(&format!(
            "flags='-O2 -gdwarf-{version} -gsplit-dwarf -ffunction-sections -c'
             cc $flags -DNAME=other {} && cc $flags {} && cc plugin.o outlined.o -o job",
            staged("plugin.c"),
            staged("outlined.c")
        ));
        assert_fully_named(&record(&lab));
        // GNU's `dwp` cannot pack DWARF 5, and LLVM 14's never ends on that of GCC.
        if version == 4 && have_program("dwp") {
            lab.sh("dwp plugin.dwo outlined.dwo -o job.dwp && rm *.dwo perftap-*/*/*.names");
            assert_fully_named(&lab.report()[0]);
        }
    }
}

#[test]
fn a_dwo_file_that_comes_back_is_used_while_another_is_still_missing() {
    let lab = Lab::new();
    lab.sh(&format!(
        "flags='-O2 -g -gsplit-dwarf -c'; cc $flags -DNAME=other {} && cc $flags -Dmain=begin {}
         echo 'int begin(int, char **); int main(int n, char **words) {{ return begin(n, words) > 9; }}' > main.c
         cc $flags main.c && cc main.o plugin.o outlined.o -o job && rm main.dwo && mv outlined.dwo away",
        staged("plugin.c"),
        staged("outlined.c")
    ));
    assert_eq!(record(&lab).function("spin", "total"), 0);
    lab.sh("mv away outlined.dwo");
    let window = lab.report().remove(0);
    assert!(window.function("spin", "total") > 0);
    assert_says(&window.warnings(), &["job lacks inlined functions"]);
}

#[test]
fn a_dwo_file_of_another_build_is_refused_and_the_right_one_is_used_when_it_comes() {
    let lab = Lab::new();
    build(&lab, "-gsplit-dwarf");
    lab.sh(&format!(
        "mv job.dwo right; cc -O2 -g -gsplit-dwarf -Dspin=other -c {} -o job.o",
        staged("outlined.c")
    ));
    let window = record(&lab);
    assert!(self_share(&window, "relax") > 0.7 && window.function("other", "total") == 0);
    assert_hot_line(&window, "outlined.c");
    assert_says(&window.warnings(), &["job lacks inlined functions", "-gsplit-dwarf"]);

    lab.sh("mkdir .debug; mv right .debug/job.dwo");
    let window = lab.report().remove(0);
    assert_fully_named(&window);
    assert!(!window.warnings().contains("-gsplit-dwarf"));
}

#[test]
fn debug_files_that_come_later_are_used_and_then_need_not_stay() {
    let lab = Lab::new();
    build(&lab, "");
    lab.sh(&format!(
        "objcopy --only-keep-debug job job.debug; {KEEP_SYMBOLS}; objcopy --add-gnu-debuglink=job.debug job; mv job.debug dwarf"
    ));
    assert!(record(&lab).share_under("job+0x") > 0.7);
    lab.sh("mv symbols job.debug");
    assert!(self_share(&lab.report()[0], "relax") > 0.7);
    lab.sh("mv dwarf job.debug");
    assert_fully_named(&lab.report()[0]);
    lab.sh("rm job.debug");
    assert_fully_named(&lab.report()[0]);
}

#[test]
fn an_openmp_loop_has_the_name_of_its_function_in_the_source() {
    let cases = [
        ("gfortran", "relax.f90", "solver::relax"),
        ("gfortran -g", "relax.f90", "solver::relax"),
        ("cc", "outlined.c", "relax"),
        ("c++ -g -x c++", "outlined.c", "relax(long)"),
    ];
    for (compiler, file, function) in cases {
        if !have_program(compiler.split(' ').next().unwrap()) {
            continue;
        }
        let lab = Lab::new();
        lab.sh(&format!("{compiler} -O2 -fopenmp {} -o job", staged(file)));
        assert_says(&lab.sh("nm job").out, &["._omp_fn.0"]);
        let window = record(&lab);
        let functions = window["functions"].to_string();
        assert!(total_share(&window, function) > 0.7, "{compiler}: {functions}");
        assert_eq!(window.function("solver::damped", "self") > 0, compiler == "gfortran -g", "{functions}");
        assert!(!functions.contains("_omp_fn") && !functions.contains("_MOD_"), "{compiler}: {functions}");
    }
}

#[test]
fn functions_that_the_linker_has_folded_are_said_to_share_their_code() {
    if !have_program("ld.gold") {
        return;
    }
    for (flags, is_folded) in [("-Wl,--icf=all", true), ("-g -Wl,--icf=all", true), ("-g", false)] {
        let lab = Lab::new();
        lab.sh(&format!("cc -O2 -ffunction-sections -fuse-ld=gold {flags} {} -o job", staged("folded.c")));
        let window = record(&lab);
        if is_folded {
            assert_says(&window.warnings(), &["count_apples", "count_pears", "share their machine code"]);
        } else {
            assert!(self_share(&window, "count_pears") > 0.7);
            assert!(!window.warnings().contains("share their machine code"));
        }
        lab.sh("rm -r job perftap-*/.modules");
        assert_eq!(lab.report()[0].warnings(), window.warnings());
    }
}
