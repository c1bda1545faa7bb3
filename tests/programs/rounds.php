<?php
// Three functions that take 60, 30 and 10% of the time, for ever. Prints a line when it starts.
//
// usage: rounds.php [fiber]

function burn($units) {
    $turns = $GLOBALS['unit'] * $units;
    for ($total = $number = 0; $number < $turns; $number++) $total += abs($number) % 7; // the work
}

class Shop {
    function sixty() { burn(6); }
}

function thirty() { burn(3); }

function ten() { burn(1); }

function serve($pause) {
    echo "\n";
    for (;;) {
        // Rounds of a fixed length could run in lockstep with the sampling timer.
        $GLOBALS['unit'] = mt_rand(5000, 15000);
        (new Shop)->sixty();
        array_map('thirty', [1]);
        $pause();
        ten();
    }
}

if (($argv[1] ?? '') != 'fiber') serve(fn() => null);
$fibers = [new Fiber('serve'), new Fiber('serve')];
foreach ($fibers as $fiber) $fiber->start(fn() => Fiber::suspend());
for (;;) foreach ($fibers as $fiber) $fiber->resume();
