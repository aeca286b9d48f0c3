-- The last part of the expression that creates the Escape hook.

-- Each use of redis.call gets an uncached replacement, which reports the correct line even for a tail call.
return function(value, line)
  if value == redis.call or value and value == twins[redis.call] then return checked_call(line) end
  if value == redis.pcall or value == pcall then return catch(value, line, run) end
  return escape(value, line)
end
