# Three methods that take 60, 30 and 10% of the time, for ever. Prints a line when it starts.
#
# usage: rounds.rb [thread | fiber]

def burn(units)
  total = 0
  ($unit * units).times { |number| total += number % 7 } # the work
end

class Shop
  def sixty = burn(6)
end

def thirty = burn(3)

def ten = burn(1)

def serve
  puts
  $stdout.flush
  loop do
    # Rounds of a fixed length could run in lockstep with the sampling timer.
    $unit = 1500 + rand(3000)
    Shop.new.sixty
    thirty
    yield if block_given?
    ten
  end
end

case ARGV[0]
when "thread" then Thread.new { serve }.join
when "fiber" then Array.new(2) { Fiber.new { serve { Fiber.yield } } }.cycle(&:resume)
else serve
end
