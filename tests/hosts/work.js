// A node program that spends its time in named functions, until it is killed.
function fibonacci(n) {
  return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2);
}

function roundTrip() {
  const rows = Array.from({ length: 2000 }, (_, id) => ({ id, name: `row ${id}` }));
  return JSON.parse(JSON.stringify(rows)).sort((a, b) => a.name.localeCompare(b.name));
}

function tick() {
  fibonacci(29);
  roundTrip();
  setImmediate(tick);
}

tick();
console.log("ready");
