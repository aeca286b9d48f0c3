-- Moves ARGV[1] units from the stock at KEYS[1] to the count sold at KEYS[2].
-- Returns both new counts, or nil if the stock is too low.
local quantity = ARGV[1] or ''
if not quantity:find('^[1-9]%d*$') then
  return redis.error_reply('ERR the quantity must be a positive integer')
end
if tonumber(redis.call('GET', KEYS[1]) or 0) < tonumber(quantity) then
  return false
end
-- A failed script keeps its earlier writes, so the unchecked key goes first.
local sold = redis.call('INCRBY', KEYS[2], quantity)
return {redis.call('DECRBY', KEYS[1], quantity), sold}
