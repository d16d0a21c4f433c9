//! Turns a symbol's name into the name that its function has in the source: of Rust, C, C++ or Fortran.

/// The suffixes that compilers give to the pieces and the specialised copies of a function. Each ends the
/// name, or leads to a number or to another suffix.
const CLONE_SUFFIXES: [&str; 14] = [
    ".cold",
    ".part.",
    ".isra.",
    ".constprop.",
    ".lto_priv.",
    ".localalias",
    ".simdclone.",
    "._loopfn.",
    ".llvm.",
    ".specialized.",
    ".argprom",
    ".argelim",
    ".__uniq.",
    ".abi0",
];

/// What GCC, clang, flang and Intel's compilers append to a function's name, to name the body of an OpenMP
/// construct that they have outlined from it.
const OPENMP_SUFFIXES: [&str; 5] = ["._omp_fn.", "._omp_cpyfn.", ".omp_outlined", "..omp_par", ".DIR.OMP."];

/// Returns the name of the function that a symbol is all or a part of.
pub fn source_name(symbol: &str) -> String {
    let name = strip_suffixes(symbol);
    demangle(name).unwrap_or_else(|| name.into())
}

/// Returns the demangled name, or `None` if `name` is not a mangled one. Rust's hash is left out.
pub fn demangle(symbol: &str) -> Option<String> {
    let name = strip_suffixes(symbol);
    if let Ok(rust_name) = rustc_demangle::try_demangle(name) {
        return Some(format!("{rust_name:#}"));
    }
    // Without this check, a C function called `f` would be read as the type `float`.
    if name.starts_with("_Z") {
        return cpp_demangle::Symbol::new(name).ok()?.demangle().ok();
    }
    demangle_gfortran(name).or_else(|| demangle_flang(name)).or_else(|| demangle_intel_fortran(name))
}

/// Returns whether the name is that of an OpenMP construct's body.
pub fn is_outlined(name: &str) -> bool {
    OPENMP_SUFFIXES.iter().any(|suffix| name.contains(suffix))
}

/// Returns a symbol's name without its version (`@GLIBC_2.2.5`) and without what a compiler has appended.
fn strip_suffixes(name: &str) -> &str {
    // Few names have any suffix, and the searches below would be a tenth of a `stop`'s symbolization.
    if !name.contains(['.', '@']) {
        return name;
    }
    let clones = CLONE_SUFFIXES.iter().filter_map(|suffix| {
        // Go's names have dots of their own, so `main.colder` must keep its end.
        let (stem, rest) = name.split_once(suffix)?;
        let is_suffix = if suffix.ends_with('.') {
            !rest.starts_with(char::is_alphabetic)
        } else {
            rest.is_empty() || rest.starts_with(['.', '@'])
        };
        is_suffix.then_some(stem.len())
    });
    let outlined = OPENMP_SUFFIXES.iter().filter_map(|suffix| name.find(suffix));
    let name = match clones.chain(outlined).chain(name.find('@')).min() {
        Some(length @ 1..) => &name[..length],
        _ => name,
    };
    // GCC numbers a function that is nested in another, as `inner.0`. A name of Go has an earlier dot.
    match name.split_once('.') {
        Some((stem, number)) if !stem.is_empty() && number.parse::<u32>().is_ok() => stem,
        _ => name,
    }
}

/// Joins the names of nested scopes, if each is a Fortran name in the lower case that compilers use.
fn join_fortran_names<'a>(names: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let is_name = |name: &&str| {
        name.starts_with(|first: char| first.is_ascii_lowercase())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
    };
    let names = Vec::from_iter(names);
    names.iter().all(is_name).then(|| names.join("::"))
}

/// Demangles `__MODULE_MOD_PROCEDURE`. A submodule follows its module after a dot.
fn demangle_gfortran(name: &str) -> Option<String> {
    let (modules, procedure) = name.strip_prefix("__")?.split_once("_MOD_")?;
    join_fortran_names(modules.split('.').chain([procedure]))
}

/// Demangles `_Q` and then names that each follow a letter: `M` for a module, `S` for a submodule, `F` for a
/// procedure that holds another, and `P` for the procedure itself.
fn demangle_flang(name: &str) -> Option<String> {
    let tagged = name.strip_prefix("_Q")?;
    let is_tag = |letter| matches!(letter, 'M' | 'S' | 'F' | 'P');
    let is_procedure = tagged.starts_with(is_tag) && tagged[tagged.rfind(is_tag)?..].starts_with('P');
    // The main program has an `F` and no name.
    let names = tagged.split(is_tag).filter(|name| !name.is_empty());
    join_fortran_names(names).filter(|joined| is_procedure && !joined.is_empty())
}

/// Demangles `MODULE_mp_PROCEDURE_`, and `HOST_IP_PROCEDURE_` for an internal procedure.
fn demangle_intel_fortran(name: &str) -> Option<String> {
    let name = name.strip_suffix('_')?;
    let (outer, procedure) = name.split_once("_mp_").or_else(|| name.split_once("_IP_"))?;
    join_fortran_names([outer, procedure])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_symbol_gets_the_name_that_its_function_has_in_the_source() {
        for (symbol, name) in [
            ("__solver_MOD_relax._omp_fn.0", "solver::relax"),
            ("__solver.sweeps_MOD_relax.constprop.0.isra.0", "solver::sweeps::relax"),
            ("inner.0._omp_fn.1", "inner"),
            ("_QMsolverPrelax..omp_par.2", "solver::relax"),
            ("_QMsolverSsweepsFrelaxPinner", "solver::sweeps::relax::inner"),
            ("_QFPinner", "inner"),
            ("solver_mp_relax_.DIR.OMP.PARALLEL.LOOP.2.split14", "solver::relax"),
            ("relax_IP_inner_", "relax::inner"),
            ("_ZN4grid5relaxEl._omp_fn.0.cold", "grid::relax(long)"),
            ("_ZN4grid5relaxEl.omp_outlined.3", "grid::relax(long)"),
            ("_ZL4walkv.__uniq.1234.llvm.56", "walk()"),
            ("work.lto_priv.0", "work"),
            ("write@@GLIBC_2.2.5", "write"),
            ("runtime.goexit.abi0", "runtime.goexit"),
        ] {
            assert_eq!(source_name(symbol), name);
        }
    }

    #[test]
    fn a_name_that_only_resembles_a_mangled_one_is_kept() {
        for name in [
            "dgemm_",
            "MAIN__",
            "_QQmain",
            "_QP",
            "_QMsolverEcount",
            "s_mp_mul",
            "__BN_MOD_mul",
            "__solver_MOD___copy_solver_Grid",
            "main.init.0",
            "main.colder",
            "main.cold_start",
            ".omp_outlined..1",
        ] {
            assert_eq!(source_name(name), name);
        }
    }
}
