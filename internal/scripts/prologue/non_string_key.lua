-- Maps a key that is not a string. All servers format integers identically, but not other numbers, and they
-- reject every other type.
if type(key) ~= 'number' then return key end
if key % 1 ~= 0 or math.abs(key) > 2 ^ 53 then
  refuse('ERR a script used the number ' .. key .. ' as a key, which cannot be renamed. Pass it as a string')
end
return known[string.format('%d', key)]
