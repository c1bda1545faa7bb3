// Three functions that take 60, 30 and 10% of the time. Halfway, `burn` gets numbers of another type, so
// that it is compiled again.
//
// usage: node --no-turbo-inlining split.js SECONDS
function burn(step, milliseconds) {
  let total = step;
  for (const end = Date.now() + milliseconds; Date.now() < end; ) {
    for (let number = 0; number < 20000; number++) total = (total + step) % 1000;
  }
  return total;
}

class Shop {
  sixty(step) {
    return burn(step, 60) + 1;
  }
}

function thirty(step) {
  return burn(step, 30) + 1;
}

function ten(step) {
  return burn(step, 10) + 1;
}

function serve(rounds) {
  for (let round = 0; round < rounds; round++) {
    const step = round < rounds / 2 ? 1 : 0.5;
    new Shop().sixty(step);
    thirty(step);
    ten(step);
  }
}

serve(10 * process.argv[2]);
