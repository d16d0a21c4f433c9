// Each line of input is a number of milliseconds of CPU time. Much of it goes to V8's builtins and to its
// parser of JSON, under two functions that do the same work 3:1.
const text = JSON.stringify(Array.from({ length: 500 }, (_, id) => ({ id, name: `row ${(id * 7919) % 500}` })));

function heavy() {
  let sum = 0;
  for (let i = 0; i < 3; i++) sum += JSON.parse(text).sort((a, b) => (a.name < b.name ? -1 : 1))[0].id;
  return sum;
}

function light() {
  return JSON.parse(text).sort((a, b) => (a.name < b.name ? -1 : 1))[0].id;
}

function work(ms) {
  const start = process.cpuUsage();
  for (let used = 0; used < ms * 1000; ) {
    heavy();
    light();
    const { user, system } = process.cpuUsage(start);
    used = user + system;
  }
}

work(50);
console.log("ready");
require("node:readline")
  .createInterface({ input: process.stdin })
  .on("line", (line) => {
    work(Number(line));
    console.log("done");
  });
